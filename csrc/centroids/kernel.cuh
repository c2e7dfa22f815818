#pragma once

#include "centroids/contract.h"
#include "grouping/voxel_points.cuh"

namespace dal3d {
namespace {

constexpr int kMaxSerialPoints = 24;  // a voxel with more is summed by the whole warp

struct Sum {
  double x, y, z, w;
};

// Sums columns [column, column + 4) of the points at begin, begin + step, ... below end.
__device__ __forceinline__ Sum sum_points(const Scan& scan, const VoxelPoints& voxel_points,
                                          int64_t column, uint32_t begin, uint32_t end,
                                          uint32_t step) {
  Sum sum{};
#pragma unroll 4
  for (uint32_t i = begin; i < end; i += step) {
    const float4 row = load_point(scan, voxel_points.points[i] - scan.first, column);
    sum = {sum.x + row.x, sum.y + row.y, sum.z + row.z, sum.w + row.w};
  }
  return sum;
}

// One thread per voxel. The summation order is fixed.
__global__ void centroid_kernel(const Centroids op, const VoxelPoints voxel_points) {
  const ThreadVoxel voxel = get_thread_voxel(op.groups, voxel_points, 1);
  const int lane = threadIdx.x % kWarpSize, count = voxel.span.end - voxel.span.begin;
  const unsigned large_voxel_lanes = __ballot_sync(kFullMask, count > kMaxSerialPoints);
  const auto sum_over_warp = [](double x) {
    return group_reduce(x, kWarpSize, [](double a, double b) { return a + b; });
  };
  for (int64_t column = 0; column < op.width; column += 4) {
    Sum sum{};
    if (count <= kMaxSerialPoints) {
      sum = sum_points(voxel.scan, voxel_points, column, voxel.span.begin, voxel.span.end, 1);
    }
    for (unsigned remaining = large_voxel_lanes; remaining; remaining &= remaining - 1) {
      const int source_lane = __ffs(remaining) - 1;
      const uint32_t begin = __shfl_sync(kFullMask, voxel.span.begin, source_lane);
      const uint32_t end = __shfl_sync(kFullMask, voxel.span.end, source_lane);
      const Sum partial =
          sum_points(voxel.scan, voxel_points, column, begin + lane, end, kWarpSize);
      const Sum total{sum_over_warp(partial.x), sum_over_warp(partial.y), sum_over_warp(partial.z),
                      sum_over_warp(partial.w)};
      if (lane == source_lane) sum = total;
    }
    if (count == 0) continue;
    const auto mean = [&](double x) { return static_cast<float>(x / count); };
    store_four_columns(op.centroids, voxel.row, op.width, column,
                       {mean(sum.x), mean(sum.y), mean(sum.z), mean(sum.w)});
  }
}

}  // namespace
}  // namespace dal3d
