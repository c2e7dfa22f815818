#pragma once

#include "grouping/maths.h"
#include "grouping/voxel_points.cuh"
#include "voxelize/contract.h"

namespace dal3d {
namespace {

// One thread per point slot of a voxel, so that one kernel writes both points and padding.
__global__ void voxelize_kernel(const Voxelize op, const VoxelPoints voxel_points) {
  const auto [scan, row, slot, span] = get_thread_voxel(op.groups, voxel_points, op.max_points);
  const int32_t count = span.end - span.begin;
  if (count == 0) return;
  const int64_t point = slot < count ? voxel_points.points[span.begin + slot] - scan.first : -1;
  for (int64_t column = 0; column < op.width; column += 4) {
    const float4 values = point < 0 ? float4{} : load_point(scan, point, column);
    store_four_columns(op.voxels, row * op.max_points + slot, op.width, column, values);
    if (slot > 0 || column > 0) continue;
    const Voxel<float> voxel = compute_voxel(op.grid, values.x, values.y, values.z);
    int32_t* zyx = op.coords + 3 * row;
    zyx[0] = voxel.z, zyx[1] = voxel.y, zyx[2] = voxel.x;
    op.counts[row] = min_value(count, op.max_points);
  }
}

}  // namespace
}  // namespace dal3d
