#include "points_in_boxes/kernel.cuh"

namespace dal3d {

template <>
void run_gpu(const PointsInBoxes& op, const Context& context) {
  auto* boxes = context.allocate_scratch<OrientedBox<float>>(op.box_ranges.total);
  launch(context, load_boxes_kernel, ceil_div(op.box_ranges.total, kPointBlockSize),
         kPointBlockSize, 0, op, boxes);
  launch(context, assign_kernel, count_point_blocks(op.scans), kPointBlockSize, 0, op, boxes);
}

}  // namespace dal3d
