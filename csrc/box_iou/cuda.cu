#include "box_iou/kernel.cuh"

namespace dal3d {

template <>
void run_gpu(const BoxIou& op, const Context& context) {
  const int64_t tile_count =
      ceil_div(op.row_count, kTileRows) * ceil_div(op.column_count, kTileColumns);
  launch(context, iou_kernel, op.frame_count * tile_count, kTileThreads, sizeof(Tile), op);
}

}  // namespace dal3d
