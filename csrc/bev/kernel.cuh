#pragma once

#include "bev/maths.h"
#include "common/scans.cuh"

namespace dal3d {
namespace {

// A cell's key is its maximum (z_key, ~point index) pair, which is independent of thread order.
using Key = unsigned long long;

struct ThreadCell {
  BevPoint<float> location;  // its cell is also -1 for an out-of-range thread
  float intensity;
  Key key;
  int64_t cell_count;  // per channel
  int64_t key_index;   // into [scans, cell_count]
  float* map_cell;     // the cell in the first channel
};

__device__ __forceinline__ ThreadCell get_thread_cell(const Bev& op) {
  const auto [scan_index, scan, index] = get_thread_point(op.scans);
  const float4 point = index < scan.count ? load_point(scan, index) : float4{kNan, 0, 0, 0};
  const BevPoint<float> location = locate_point(op, point.x, point.y, point.z);
  const int64_t cell_count = int64_t{op.x.cell_count} * op.y.cell_count;
  const int64_t cell = max_value(location.cell, 0);
  const Key key = Key{static_cast<uint32_t>(location.z_key)} << 32 | ~static_cast<uint32_t>(index);
  return {location,
          point.w,
          key,
          cell_count,
          scan_index * cell_count + cell,
          op.maps + scan_index * (op.z.cell_count + 2) * cell_count + cell};
}

// One thread per point. op.maps and keys, [scans, cell_count], must be zeroed. Heights are
// non-negative, so their bit patterns have the same order. Leaves integer counts in the density
// channel.
__global__ void scatter_kernel(const Bev op, Key* keys) {
  const ThreadCell target = get_thread_cell(op);
  if (target.location.cell < 0) return;
  auto* channels = reinterpret_cast<int32_t*>(target.map_cell);
  atomicMax(channels + target.location.slice * target.cell_count, to_bits(target.location.height));
  atomicAdd(channels + op.z.cell_count * target.cell_count, 1);
  atomicMax(keys + target.key_index, target.key);
}

// One thread per point. A cell's highest point finalises it, so empty cells are not revisited.
__global__ void finalize_kernel(const Bev op, const Key* keys,
                                const __grid_constant__ DensityTable densities) {
  const ThreadCell target = get_thread_cell(op);
  if (target.location.cell < 0 || keys[target.key_index] != target.key) return;
  float* density = target.map_cell + op.z.cell_count * target.cell_count;
  density[0] = densities.values[min_value(to_bits(density[0]), kSaturationCount)];
  density[target.cell_count] = target.intensity;
}

}  // namespace
}  // namespace dal3d
