#include "nms/kernel.cuh"

namespace dal3d {

template <>
void run_gpu(const Nms& op, const Context& context) {
  const int64_t boxes = op.frame_count * op.count, words = op.frame_count * kWarpSize * kChunkBoxes;
  unsigned* suppressors =
      context.allocate_scratch<unsigned>(words + ceil_div(boxes, sizeof(unsigned)));
  bool* suppressed = reinterpret_cast<bool*>(suppressors + words);
  fill_bytes(context, suppressed, 0, boxes);
  fill_bytes(context, op.kept, 0xff, boxes);
  fill_bytes(context, op.kept_counts, 0, op.frame_count);
  for (int64_t first = 0; first < op.count; first += kChunkBoxes) {
    const BoxChunk chunk{first, min_value<int64_t>(kChunkBoxes, op.count - first), suppressors,
                         suppressed};
    launch(context, suppressor_kernel,
           op.frame_count * chunk.count_tile_rows() * chunk.count_tile_columns(), kTileThreads,
           sizeof(SuppressorTile), op, chunk);
    launch(context, resolve_kernel, op.frame_count, round_up(chunk.count, kWarpSize),
           kWarpSize * sizeof(unsigned), op, chunk);
  }
}

}  // namespace dal3d
