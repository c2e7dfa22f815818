// Iterates over the points of voxels on the CPU. A task is a range of one scan's voxels and visits
// their points in scan order, so that results are independent of the thread count.
#pragma once

#include "common/lanes.h"
#include "common/parallel.h"
#include "grouping/contract.h"

namespace dal3d {
namespace {

struct VoxelRange {
  Scan scan;
  const int32_t* inverse;  // [scan.count]
  int32_t begin, count;    // voxel indices within the scan
  int64_t first;           // the output row of voxel `begin`

  // Calls callback(point, voxel), with `voxel` relative to `begin`.
  template <class Callback>
  DAL3D_INLINE void for_each_point(Callback callback) const {
    for (int64_t i = begin; i < scan.count; i += kLanes) {  // voxel v starts at point v or later
      const Ints voxel = load<Ints>(inverse + i, scan.count - i);
      const Ints in_range = (voxel >= begin) & (voxel < begin + count);
      for_each_lane(to_bitmask(in_range, scan.count - i), [&](int l) {
        callback(scan.points + (i + l) * scan.width, inverse[i + l] - begin);
      });
    }
  }
};

// Gives every thread a range, and splits further so that a range fits the cache. The split is
// capped because each range rereads `inverse`.
inline int64_t count_ranges_per_scan(const Groups& groups, int thread_count) {
  const int64_t range_count = ceil_div(thread_count, groups.scans.count);
  return range_count * min_value<int64_t>(1 + (groups.max_voxel_count / range_count >> 15), 8);
}

// Calls work(range, thread) for ranges that partition the voxels.
template <class Work>
void for_each_voxel_range(const Groups& groups, int thread_count, Work work) {
  const int64_t range_count = count_ranges_per_scan(groups, thread_count);
  parallel_for(thread_count, groups.scans.count * range_count, [&](int64_t task, int thread) {
    const int64_t scan_index = task / range_count, range = task % range_count;
    const int64_t voxel_count = groups.starts[scan_index + 1] - groups.starts[scan_index];
    const int32_t begin = voxel_count * range / range_count;
    const int32_t end = voxel_count * (range + 1) / range_count;
    if (begin == end) return;
    const Scan scan = groups.scans[scan_index];
    work(VoxelRange{scan, groups.inverse + scan.first, begin, end - begin,
                    groups.starts[scan_index] + begin},
         thread);
  });
}

}  // namespace
}  // namespace dal3d
