// The points of each voxel on the GPU, in scan order.
#pragma once

#include "common/scans.cuh"
#include "grouping/contract.h"

namespace dal3d {

struct alignas(8) Span {
  int32_t begin, end;
};

struct VoxelPoints {
  const int32_t* points;  // [points]: indices into the batch, contiguous per voxel
  const Span* spans;      // [voxels]: ranges of `points`
};

VoxelPoints sort_points_by_voxel(const Groups& groups, const Context& context);

namespace {

// Returns the grid size. Every scan gets the blocks that the scan with most voxels needs.
inline int64_t count_voxel_blocks(const Groups& groups, int64_t threads_per_voxel) {
  return groups.scans.count * ceil_div(groups.max_voxel_count * threads_per_voxel, kPointBlockSize);
}

struct ThreadVoxel {
  Scan scan;
  int64_t row;   // in the outputs
  int64_t slot;  // in [0, threads_per_voxel)
  Span span;     // empty for an out-of-range thread
};

__device__ __forceinline__ ThreadVoxel get_thread_voxel(const Groups& groups,
                                                        const VoxelPoints& voxel_points,
                                                        int64_t threads_per_voxel) {
  const unsigned blocks = ceil_div(groups.max_voxel_count * threads_per_voxel, kPointBlockSize);
  const unsigned scan_index = blockIdx.x / blocks;
  const uint64_t thread = uint64_t{blockIdx.x % blocks} * kPointBlockSize + threadIdx.x;
  const int64_t voxel = thread / threads_per_voxel, row = groups.starts[scan_index] + voxel;
  return {groups.scans[scan_index], row, static_cast<int64_t>(thread) - voxel * threads_per_voxel,
          row < groups.starts[scan_index + 1] ? voxel_points.spans[row] : Span{}};
}

// Writes columns [column, column + 4) of `row` in an aligned [rows, width] table, clipped to
// `width`. `column` is a multiple of 4.
__device__ __forceinline__ void store_four_columns(float* table, int64_t row, int64_t width,
                                                   int64_t column, float4 value) {
  float* dst = table + row * width + column;
  if (width % 4 == 0) {
    *reinterpret_cast<float4*>(dst) = value;
    return;
  }
  dst[0] = value.x;
  if (column + 1 < width) dst[1] = value.y;
  if (column + 2 < width) dst[2] = value.z;
  if (column + 3 < width) dst[3] = value.w;
}

}  // namespace
}  // namespace dal3d
