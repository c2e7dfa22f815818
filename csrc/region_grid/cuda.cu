#include "region_grid/kernel.cuh"

namespace dal3d {

template <>
void run_gpu(const GridBounds& op, const Context& context) {
  const int64_t blocks = ceil_div(op.points.frame_count * op.points.cell_count, 4 * kGridBlockSize);
  fill_bytes(context, op.bounds, 0x7f, 4);
  launch(context, grid_bounds_kernel, min_value<int64_t>(blocks, 1024), kGridBlockSize,
         kWarpSize * sizeof(int32_t), op);
}

template <>
void run_gpu(const GridSlots& op, const Context& context) {
  launch(context, grid_slots_kernel,
         ceil_div(op.points.frame_count * op.points.cell_count, kGridBlockSize), kGridBlockSize, 0,
         op);
}

}  // namespace dal3d
