#include <bit>

#include "common/sort.h"
#include "grouping/kernel.cuh"

namespace dal3d {

template <>
void run_gpu(const Grouping& op, const Context& context) {
  const Scans& scans = op.scans;
  if (scans.point_count == 0) return fill_bytes(context, op.starts, 0, scans.count + 1);
  if (scans.point_count > INT32_MAX) {
    throw std::length_error("a batch on a GPU must have fewer than 2^31 points; split it");
  }
  // One allocation, since each costs as much as a launch.
  const int64_t slot_count = scans.point_count * kSlotsPerPoint;
  const int64_t warps = scans.count * count_warps_per_scan(scans);
  uint32_t* table = context.allocate_scratch<uint32_t>(slot_count + 2 * warps + scans.count);
  auto* warp_leaders = reinterpret_cast<WarpLeaders*>(table + slot_count);
  auto* totals = reinterpret_cast<int32_t*>(warp_leaders + warps);

  fill_bytes(context, table, 0xff, slot_count);
  launch(context, insert_kernel, count_point_blocks(scans), kPointBlockSize, 0, op, table);
  launch(context, leader_kernel, count_point_blocks(scans), kPointBlockSize, 0, op, table,
         warp_leaders);
  launch(context, prefix_sum_kernel, scans.count, kPrefixSumThreads, kWarpSize * sizeof(int32_t),
         op, warp_leaders, totals);
  launch(context, voxel_index_kernel, count_point_blocks(scans), kPointBlockSize, 0, op,
         warp_leaders, totals);
}

VoxelPoints sort_points_by_voxel(const Groups& groups, const Context& context) {
  const int64_t count = groups.scans.point_count, pitch = round_up(count, 64);
  int32_t* unsorted = context.allocate_scratch<int32_t>(3 * pitch + 2 * groups.voxel_count);
  int32_t *voxels = unsorted + pitch, *points = voxels + pitch;
  auto* spans = reinterpret_cast<Span*>(points + pitch);
  const int64_t blocks = ceil_div(count, kPointBlockSize);

  launch(context, iota_kernel, blocks, kPointBlockSize, 0, count, unsorted);
  // This key width sorts -1 after every voxel. Omitting the scan index saves a radix pass.
  const int bits = std::bit_width<uint64_t>(groups.max_voxel_count);
  sort_pairs(context, groups.inverse, unsorted, count, bits, voxels, points);
  launch(context, span_kernel, blocks, kPointBlockSize, 0, groups, voxels, points, spans);
  return {points, spans};
}

}  // namespace dal3d
