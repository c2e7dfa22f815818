#include "head/kernel.cuh"

namespace dal3d {

template <>
void run_gpu(const Head& op, const Context& context) {
  constexpr int kPatchFloats = 7 << 10;
  const Features& in = op.features;
  HeadTile tile{128, choose_group_size(op.class_count / op.anchor_count, kHeadSlots), 0};
  const auto count_threads = [&] {
    return max_value(tile.pixel_count / kThreadPixels * op.class_count,
                     tile.pixel_count * op.anchor_count * tile.group_size);
  };
  while (count_threads() > kMaxThreads) tile.pixel_count /= 2;
  tile.channels = min_value<int64_t>(in.channels, kPatchFloats / tile.get_channel_pitch(op.size));
  const int threads = round_up(count_threads(), kWarpSize);
  const int floats = max_value(tile.channels * tile.get_channel_pitch(op.size),
                               kTransposePasses * op.class_count * tile.get_pitch());
  launch(context, op.size == 1 ? head_kernel<1> : head_kernel<3>,
         in.frame_count * in.height * ceil_div(in.width, tile.pixel_count), threads,
         floats * sizeof(float), op, tile);
}

}  // namespace dal3d
