// A voxel's leader is its first point, and its index is the number of leaders before that point.
#pragma once

#include "grouping/maths.h"
#include "grouping/voxel_points.cuh"

namespace dal3d {
namespace {

constexpr uint32_t kNone = ~0u;
constexpr int kSlotsPerPoint = 2;  // in the hash table
constexpr int kPrefixSumThreads = 1024;

// The leaders among a warp's points.
struct alignas(8) WarpLeaders {
  uint32_t leaders;         // one bit per lane
  int32_t preceding_count;  // leaders in the scan's earlier warps
};

DAL3D_INLINE int64_t count_warps_per_scan(const Scans& scans) {
  return round_up(scans.max_point_count, kPointBlockSize) / kWarpSize;
}

__device__ __forceinline__ Voxel<float> load_voxel(const Grid& grid, const Scan& scan, int64_t i) {
  const float4 point = load_point(scan, i);
  return compute_voxel(grid, point.x, point.y, point.z);
}

// One thread per point; writes its voxel's slot to op.inverse. table: [points, kSlotsPerPoint],
// initialised to kNone. A slot only stores points of one voxel, and ends with the first of them.
__global__ void insert_kernel(const Grouping op, uint32_t* table) {
  const auto [scan_index, scan, index] = get_thread_point(op.scans);
  const Voxel<float> voxel = index < scan.count ? load_voxel(op.grid, scan, index) : Voxel<float>{};

  // Consecutive points often share a voxel, so only the first of each run is inserted.
  const int lane = threadIdx.x % kWarpSize;
  const auto shuffle_up = [&](int32_t x) {
    return __shfl_sync(kFullMask, x, max_value(lane - 1, 0));
  };
  const Voxel<float> last{shuffle_up(voxel.x), shuffle_up(voxel.y), shuffle_up(voxel.z),
                          shuffle_up(voxel.valid)};
  const bool starts_run = lane == 0 || voxel.valid != last.valid || !voxel.is_same_cell(last);
  const int run_start =
      31 - __clz(__ballot_sync(kFullMask, starts_run) & (kFullMask >> (31 - lane)));

  uint32_t slot = kNone;
  if (starts_run && voxel.valid) {
    const uint32_t slot_count = scan.count * kSlotsPerPoint, point = index;
    table += scan.first * kSlotsPerPoint;
    slot = uint64_t{hash_cell<uint32_t>(voxel.x, voxel.y, voxel.z, 0)} * slot_count >> 32;
    for (;; slot = slot + 1 < slot_count ? slot + 1 : 0) {
      const uint32_t occupant = atomicCAS(table + slot, kNone, point);
      if (occupant == kNone) break;
      if (!voxel.is_same_cell(load_voxel(op.grid, scan, occupant))) continue;
      if (point < occupant) atomicMin(table + slot, point);
      break;
    }
  }
  slot = __shfl_sync(kFullMask, slot, run_start);
  if (index < scan.count) op.inverse[scan.first + index] = slot;
}

// One thread per point; replaces its slot with its leader.
// warp_leaders: [scans, count_warps_per_scan]
__global__ void leader_kernel(const Grouping op, const uint32_t* table, WarpLeaders* warp_leaders) {
  const auto [scan_index, scan, index] = get_thread_point(op.scans);
  int32_t leader = -1;
  if (index < scan.count) {
    const uint32_t slot = op.inverse[scan.first + index];
    if (slot != kNone) leader = table[scan.first * kSlotsPerPoint + slot];
    op.inverse[scan.first + index] = leader;
  }
  const uint32_t leaders = __ballot_sync(kFullMask, leader == index);
  if (index % kWarpSize == 0) {
    warp_leaders[scan_index * count_warps_per_scan(op.scans) + index / kWarpSize] = {leaders, 0};
  }
}

// Returns the inclusive prefix sum of `x` over the warp.
__device__ __forceinline__ int32_t inclusive_scan(int32_t x) {
  const int lane = threadIdx.x % kWarpSize;
  for (int offset = 1; offset < kWarpSize; offset *= 2) {
    const int32_t preceding = __shfl_sync(kFullMask, x, max_value(lane - offset, 0));
    if (lane >= offset) x += preceding;
  }
  return x;
}

// One block of kPrefixSumThreads per scan. totals: [scans], the number of voxels kept.
__global__ void __launch_bounds__(kPrefixSumThreads)
    prefix_sum_kernel(const Grouping op, WarpLeaders* warp_leaders, int32_t* totals) {
  int32_t* warp_sums = get_shared_memory<int32_t>();
  const int lane = threadIdx.x % kWarpSize, warp = threadIdx.x / kWarpSize;
  const int64_t count = ceil_div(op.scans[blockIdx.x].count, kWarpSize);
  warp_leaders += blockIdx.x * count_warps_per_scan(op.scans);
  int32_t total = 0;
  for (int64_t begin = 0; begin < count; begin += kPrefixSumThreads) {
    const int64_t i = begin + threadIdx.x;
    const int32_t value = i < count ? __popc(warp_leaders[i].leaders) : 0;
    const int32_t lane_prefix_sum = inclusive_scan(value);
    if (lane == kWarpSize - 1) warp_sums[warp] = lane_prefix_sum;
    __syncthreads();
    const int32_t warp_prefix_sum = inclusive_scan(warp_sums[lane]);
    const int32_t preceding = __shfl_sync(kFullMask, warp_prefix_sum, warp) - warp_sums[warp];
    if (i < count) warp_leaders[i].preceding_count = total + preceding + (lane_prefix_sum - value);
    total += __shfl_sync(kFullMask, warp_prefix_sum, kWarpSize - 1);
    __syncthreads();
  }
  if (threadIdx.x == 0) totals[blockIdx.x] = min_value(total, op.max_voxels);
}

// One thread per point; replaces its leader with its voxel index. The first warp also computes
// op.starts from `totals`.
__global__ void voxel_index_kernel(const Grouping op, const WarpLeaders* warp_leaders,
                                   const int32_t* totals) {
  if (blockIdx.x == 0 && threadIdx.x < kWarpSize) {
    int32_t total = 0;
    for (int64_t begin = 0; begin <= op.scans.count; begin += kWarpSize) {
      const int64_t i = begin + threadIdx.x;
      const int32_t value = i < op.scans.count ? totals[i] : 0, sum = total + inclusive_scan(value);
      if (i <= op.scans.count) op.starts[i] = sum - value;
      total = __shfl_sync(kFullMask, sum, kWarpSize - 1);
    }
  }
  const auto [scan_index, scan, index] = get_thread_point(op.scans);
  if (index >= scan.count) return;
  const int32_t leader = op.inverse[scan.first + index];
  if (leader < 0) return;
  const WarpLeaders entry =
      warp_leaders[scan_index * count_warps_per_scan(op.scans) + leader / kWarpSize];
  const int32_t voxel =
      entry.preceding_count + __popc(entry.leaders & ((1u << leader % kWarpSize) - 1));
  op.inverse[scan.first + index] = voxel < op.max_voxels ? voxel : -1;
}

__global__ void iota_kernel(int64_t count, int32_t* indices) {
  const int64_t i = int64_t{blockIdx.x} * kPointBlockSize + threadIdx.x;
  if (i < count) indices[i] = i;
}

// One thread per element of `voxels` and `points`, which are sorted by voxel and then by point.
// Voxel indices are per scan, so a run of equal indices contains one voxel from each scan.
__global__ void span_kernel(const Groups groups, const int32_t* voxels, const int32_t* points,
                            Span* spans) {
  const int64_t i = int64_t{blockIdx.x} * kPointBlockSize + threadIdx.x;
  if (i >= groups.scans.point_count || voxels[i] < 0) return;
  const int32_t voxel = voxels[i], point = points[i];
  int32_t scan_index = 0;
  for (int32_t end = groups.scans.count; end - scan_index > 1;) {
    const int32_t middle = scan_index + (end - scan_index) / 2;
    (groups.scans.table[middle].first <= point ? scan_index : end) = middle;
  }
  const Scan scan = groups.scans[scan_index];
  Span& span = spans[groups.starts[scan_index] + voxel];
  if (i == 0 || voxels[i - 1] != voxel || points[i - 1] < scan.first) span.begin = i;
  if (i + 1 == groups.scans.point_count || voxels[i + 1] != voxel ||
      points[i + 1] >= scan.first + scan.count) {
    span.end = i + 1;
  }
}

}  // namespace
}  // namespace dal3d
