#include "frustum/kernel.cuh"

namespace dal3d {

template <>
void run_gpu(const Frustum& op, const Context& context) {
  if (op.box_ranges.total == 0) return;
  fill_bytes(context, op.crops, 0, op.box_ranges.total * 2 * op.size * op.size);
  for (const CropStage stage : {CropStage::min_depth, CropStage::min_index, CropStage::write}) {
    launch(context, crop_kernel, count_point_blocks(op.scans), kPointBlockSize, 0, op, stage);
  }
}

}  // namespace dal3d
