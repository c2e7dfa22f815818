#include "voxelize/kernel.cuh"

namespace dal3d {

template <>
void run_gpu(const Voxelize& op, const Context& context) {
  if (op.groups.voxel_count == 0) return;
  const VoxelPoints voxel_points = sort_points_by_voxel(op.groups, context);
  launch(context, voxelize_kernel, count_voxel_blocks(op.groups, op.max_points), kPointBlockSize, 0,
         op, voxel_points);
}

}  // namespace dal3d
