#include "centroids/kernel.cuh"

namespace dal3d {

template <>
void run_gpu(const Centroids& op, const Context& context) {
  if (op.groups.voxel_count == 0) return;
  const VoxelPoints voxel_points = sort_points_by_voxel(op.groups, context);
  launch(context, centroid_kernel, count_voxel_blocks(op.groups, 1), kPointBlockSize, 0, op,
         voxel_points);
}

}  // namespace dal3d
