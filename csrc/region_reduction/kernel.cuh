// The cells are sorted by region. A warp then reduces a region in a fixed order, with adjacent
// cells in adjacent lanes.
#pragma once

#include "common/gpu.cuh"
#include "region_reduction/maths.h"

namespace dal3d {
namespace {

constexpr int kRegionBlockSize = 128;
constexpr int kWarpChannels = 8;  // a 32-byte sector of channels-last float32

// One warp for the scores and classes, and one for every kWarpChannels channels.
DAL3D_INLINE int64_t count_warps_per_region(const RegionReduction& op) {
  return 1 + (op.features.data ? ceil_div(op.features.channel_count, kWarpChannels) : 0);
}

// One thread per cell. Cells of no region get the key region_count, which sorts last.
__global__ void region_key_kernel(const RegionReduction op, int32_t* keys, int32_t* cells) {
  const int64_t i = int64_t{blockIdx.x} * kRegionBlockSize + threadIdx.x;
  if (i >= op.frame_count * op.cell_count) return;
  keys[i] = min_value<uint32_t>(op.regions[i], op.region_count);
  cells[i] = i;
}

// One thread per element of starts, [region_count + 1]: the number of smaller `sorted_keys`.
__global__ void region_start_kernel(const RegionReduction op, const int32_t* sorted_keys,
                                    int32_t* starts) {
  const int64_t region = int64_t{blockIdx.x} * kRegionBlockSize + threadIdx.x;
  if (region > op.region_count) return;
  int32_t begin = 0;
  for (int32_t end = op.frame_count * op.cell_count; begin < end;) {
    const int32_t middle = begin + (end - begin) / 2;
    sorted_keys[middle] < region ? begin = middle + 1 : end = middle;
  }
  starts[region] = begin;
}

template <class T>
__device__ __forceinline__ T sum_over_warp(T x) {
  return group_reduce(x, kWarpSize, [](T a, T b) { return a + b; });
}

// cells: [count], offsets into the flattened frames.
__device__ __forceinline__ void reduce_scores(const RegionReduction& op, int64_t region,
                                              const int32_t* cells, uint32_t count) {
  const uint32_t lane = threadIdx.x % kWarpSize;
  if (lane == 0) op.counts[region] = count;
  if (op.labels) {
    int32_t* histogram = op.histogram + region * op.class_count;
    for (int64_t c = lane; c < op.class_count; c += kWarpSize) histogram[c] = 0;
    __syncwarp();
    for (uint32_t i = lane; i < count; i += kWarpSize) {
      const int32_t label = op.labels[cells[i]];
      if (is_valid_label(op, label)) atomicAdd(histogram + label, 1);
    }
    __syncwarp();
  }
  if (!op.scores) return;
  double sum = 0;
  float maximum = -kInfinity;
  for (uint32_t i = lane; i < count; i += kWarpSize) {
    const float score = compute_weighted_score(op, cells[i], region);
    sum += score, maximum = fast_max(maximum, score);
  }
  sum = sum_over_warp(sum);
  maximum = group_reduce(maximum, kWarpSize, [](float a, float b) { return fast_max(a, b); });
  if (lane == 0) op.values[region] = finalize_region(op, region, sum, maximum);
}

__device__ __forceinline__ void sum_features(const RegionReduction& op, int64_t region,
                                             const int32_t* cells, uint32_t count,
                                             int64_t first_channel) {
  const CellFeatures& in = op.features;
  const uint32_t lane = threadIdx.x % kWarpSize, cell_count = op.cell_count;
  const int channel_count = min_value<int64_t>(kWarpChannels, in.channel_count - first_channel);
  float sums[kWarpChannels] = {};
  dispatch_dtype(in.dtype, in.data, [&](const auto* data) {
    for (uint32_t i = lane; i < count; i += kWarpSize) {
      const uint32_t cell = cells[i];
      const auto* src = data + cell / cell_count * in.frame_stride +
                        cell % cell_count * in.cell_stride + first_channel * in.channel_stride;
      DAL3D_UNROLL
      for (int k = 0; k < kWarpChannels; ++k) {
        if (k < channel_count) sums[k] += widen(src[k * in.channel_stride]);
      }
    }
  });
  DAL3D_UNROLL
  for (int k = 0; k < kWarpChannels; ++k) {
    if (k >= channel_count) break;
    const float sum = sum_over_warp(sums[k]);
    if (lane == 0) op.feature_sums[region * in.channel_count + first_channel + k] = sum;
  }
}

__global__ void region_kernel(const RegionReduction op, const int32_t* sorted_cells,
                              const int32_t* starts) {
  const int64_t warp = (int64_t{blockIdx.x} * kRegionBlockSize + threadIdx.x) / kWarpSize;
  const int64_t region = warp / count_warps_per_region(op);
  const int64_t part = warp % count_warps_per_region(op);
  if (region >= op.region_count) return;
  const int32_t* cells = sorted_cells + starts[region];
  const uint32_t count = starts[region + 1] - starts[region];
  if (part == 0) return reduce_scores(op, region, cells, count);
  sum_features(op, region, cells, count, (part - 1) * kWarpChannels);
}

}  // namespace
}  // namespace dal3d
