// Grouping for any grid; bounded.h has a faster path for most bounded ones.
//
// A voxel's leader is its first point. Leaders are found without probing, whose branches are
// unpredictable: a slot stores the first point that hashes to it, and the few points that find
// another voxel's leader in their slot are retried in a new round with a new hash seed.
#include <bit>

#include "common/lanes.h"
#include "common/parallel.h"
#include "common/points.h"
#include "grouping/bounded.h"
#include "grouping/maths.h"

namespace dal3d {
namespace {

using Unsigned = Vector<uint32_t>;

constexpr int32_t kCollided = -2;
constexpr int64_t kBlockPoints = 4096;     // per task
constexpr int64_t kCachedSlots = 1 << 18;  // a larger table is prefetched
constexpr int64_t kPrefetchDistance = 64;  // in points

int64_t count_slots(int64_t point_count) {
  return min_value<uint64_t>(std::bit_ceil<uint64_t>(point_count + point_count / 2 + 64), 1u << 31);
}

int64_t compute_workspace_size(int64_t point_count) {
  return kLanes + count_slots(point_count) + 2 * round_up(point_count + kLanes, kLanes);
}

// Returns the voxels of the kLanes points at `point_indices`.
DAL3D_INLINE Voxel<Floats> gather_voxels(const Grid& grid, const Scan& scan, Ints point_indices) {
  alignas(64) uint32_t indices[kLanes];
  store(indices, point_indices);
  Floats p[4];
  if (scan.width > 3) {
    gather_four_columns([&](int l) { return scan.points + indices[l] * scan.width; }, p);
  } else {
    for (int c = 0; c < 3; ++c) {
      p[c] =
          generate_lanes<Floats>([&](int l) { return scan.points[indices[l] * scan.width + c]; });
    }
  }
  return compute_voxel(grid, p[0], p[1], p[2]);
}

// Runs one round over the `count` points in `pending`, or over all points if kFirst. Writes each
// point's leader, -1 or kCollided to results[0 .. count).
// table: [count_slots(count)]; table[-1] must be writable.
template <bool kFirst>
void find_leaders(const Grid grid, const Scan scan, int thread_count, uint32_t seed,
                  const int32_t* pending, int64_t count, int32_t* table, int32_t* results) {
  const auto load_voxels = [&](int64_t i) __attribute__((always_inline)) {
    if constexpr (!kFirst) {
      for (int64_t k = i + kPrefetchDistance; k < min_value(i + kPrefetchDistance + kLanes, count);
           ++k) {
        __builtin_prefetch(scan.points + pending[k] * scan.width);
      }
      return gather_voxels(grid, scan, load<Ints>(pending + i, count - i));
    }
    Floats p[4];
    load_points(scan, i, p);
    return compute_voxel(grid, p[0], p[1], p[2]);
  };
  const auto for_each_block = [&](auto work) {
    parallel_for(thread_count, ceil_div(count, kBlockPoints), [&](int64_t block, int) {
      work(block * kBlockPoints, min_value(count, (block + 1) * kBlockPoints));
    });
  };

  const int64_t slot_count = count_slots(count);
  const int shift = 32 - std::countr_zero<uint64_t>(slot_count);
  for_each_block([&](int64_t begin, int64_t end) {
    for (int64_t i = begin; i < end; i += kLanes) {
      const Voxel<Floats> voxel = load_voxels(i);
      const Unsigned x = Unsigned(voxel.x), y = Unsigned(voxel.y), z = Unsigned(voxel.z);
      // A tile of 4 x 4 voxels shares a cache line, since consecutive points are spatially close.
      const Ints slot = Ints(hash_cell(x >> 2, y >> 2, z, seed) >> shift ^ (x & 3) ^ (y & 3) << 2);
      store(results + i, voxel.valid ? slot : -1, count - i);
    }
  });

  const auto prefetch_slots = [&](int64_t i) __attribute__((always_inline)) {
    if (slot_count <= kCachedSlots) return;
    for (int l = 0; l < kLanes; ++l) __builtin_prefetch(table + results[i + l]);
  };

  // Iterates backwards, so that the first point writes last. Unwritten slots are never read.
  for (int64_t i = round_up(count, kLanes); (i -= kLanes) >= 0;) {
    if (i >= kPrefetchDistance) prefetch_slots(i - kPrefetchDistance);
    const unsigned valid = to_bitmask(load<Ints>(results + i, count - i) >= 0, count - i);
    const auto point = [&](int l) { return kFirst ? static_cast<int32_t>(i + l) : pending[i + l]; };
    if (valid == (1u << kLanes) - 1) {
      // Loads precede stores in groups of four: some processors stall a load until the addresses of
      // earlier stores are known.
      DAL3D_UNROLL
      for (int l = kLanes - 4; l >= 0; l -= 4) {
        const int32_t *indices = results + i + l, a = indices[0], b = indices[1], c = indices[2],
                      d = indices[3];
        table[d] = point(l + 3), table[c] = point(l + 2), table[b] = point(l + 1);
        table[a] = point(l);
      }
    } else if (valid) {
      for (int l = min_value<int64_t>(kLanes, count - i); l-- > 0;) {
        table[results[i + l]] = point(l);
      }
    }
  }
  table[-1] = -1;

  for_each_block([&](int64_t begin, int64_t end) {
    for (int64_t i = begin; i < end; i += kLanes) {
      if (i + kPrefetchDistance + kLanes <= end) prefetch_slots(i + kPrefetchDistance);
      if (!to_bitmask(load<Ints>(results + i, end - i) >= 0)) continue;
      for (int64_t k = i; k < min_value(i + kLanes, end); ++k) results[k] = table[results[k]];
    }
    for (int64_t i = begin; i < end; i += kLanes) {
      if (slot_count > kCachedSlots && i + kPrefetchDistance + kLanes <= end) {
        for (int l = 0; l < kLanes; ++l) {
          __builtin_prefetch(scan.points +
                             max_value(results[i + kPrefetchDistance + l], 0) * scan.width);
        }
      }
      const Ints leader = load<Ints>(results + i, end - i);
      if (!to_bitmask(leader >= 0)) continue;
      const Ints same =
          load_voxels(i).is_same_cell(gather_voxels(grid, scan, leader < 0 ? 0 : leader));
      store(results + i, (same | (leader < 0)) ? leader : kCollided, end - i);
    }
  });
}

// Replaces `leaders` with voxel indices in place. Returns the voxel count.
int64_t assign_voxel_indices(int32_t* leaders, int64_t count, int32_t max_voxels) {
  int32_t voxel_count = 0;
  for (int64_t i = 0; i < count; i += kLanes) {
    const Ints leader = load<Ints>(leaders + i, count - i);
    if (!to_bitmask(leader >= 0)) continue;
    const Ints self = make_lane_indices() + static_cast<int32_t>(i);
    const Ints leader_prefix_sum = inclusive_scan((leader == self) & 1);
    const Ints voxel = leader_prefix_sum + (voxel_count - 1);
    voxel_count += leader_prefix_sum[kLanes - 1];
    // After this store, a leader's entry is its voxel index, and an invalid point's entry is -1.
    store(leaders + i, (voxel >= max_voxels) | (leader >> 31) | voxel, count - i);
    alignas(64) int32_t leader_indices[kLanes];
    store(leader_indices, leader < 0 ? self : leader);
    if (count - i >= kLanes) {
      DAL3D_UNROLL
      for (int l = 0; l < kLanes; ++l) leaders[i + l] = leaders[leader_indices[l]];
    } else {
      for (int l = 0; l < count - i; ++l) leaders[i + l] = leaders[leader_indices[l]];
    }
  }
  return min_value(voxel_count, max_voxels);
}

// Returns the number of voxels.
int64_t group_scan(const Grouping& op, const Scan scan, int thread_count, int32_t* workspace) {
  int32_t* table = workspace + kLanes;
  int32_t* pending = workspace + kLanes + count_slots(scan.count);
  int32_t* results = pending + round_up(scan.count + kLanes, kLanes);
  int32_t* leaders = op.inverse + scan.first;

  if (has_small_keys(op.grid)) {
    parallel_for(thread_count, ceil_div(scan.count, kKeyBlockPoints), [&](int64_t block, int) {
      compute_keys(op.grid, scan, block * kKeyBlockPoints, leaders);
    });
    const int64_t slot_count = count_slots(min_value(scan.count, 3 * int64_t{op.max_voxels}));
    return index_keys(leaders, scan.count, op.max_voxels, table, slot_count, pending);
  }
  find_leaders<true>(op.grid, scan, thread_count, 0, nullptr, scan.count, table, leaders);
  int64_t collision_count = 0;
  for (int64_t i = 0; i < scan.count; i += kLanes) {
    const Ints collided = load<Ints>(leaders + i, scan.count - i) == kCollided;
    collision_count += compress_store(pending + collision_count,
                                      make_lane_indices() + static_cast<int32_t>(i), collided);
  }
  for (uint32_t seed = 1; collision_count > 0; ++seed) {
    const int64_t count = std::exchange(collision_count, 0);
    find_leaders<false>(op.grid, scan, count < 4 * kBlockPoints ? 1 : thread_count, seed, pending,
                        count, table, results);
    for (int64_t i = 0; i < count; ++i) {
      leaders[pending[collision_count] = pending[i]] = results[i];
      collision_count += results[i] == kCollided;
    }
  }
  return assign_voxel_indices(leaders, scan.count, op.max_voxels);
}

}  // namespace

template <>
void run_cpu<kIsa>(const Grouping& op, const Context& context) {
  const int thread_count = choose_thread_count(context, op.scans.point_count);
  // Parallelises over scans, or within a scan if one scan has most of the points.
  const int scan_thread_count =
      2 * op.scans.max_point_count > op.scans.point_count + op.scans.max_point_count / 2
          ? 1
          : thread_count;
  const int64_t pitch = compute_workspace_size(op.scans.max_point_count);
  const bool by_scan = op.scans.count < scan_thread_count;
  int32_t* workspace =
      context.allocate_scratch<int32_t>((by_scan ? op.scans.count : scan_thread_count) * pitch);
  parallel_for(scan_thread_count, op.scans.count, [&](int64_t scan_index, int thread) {
    op.starts[scan_index + 1] =
        group_scan(op, op.scans[scan_index], thread_count / scan_thread_count,
                   workspace + (by_scan ? scan_index : thread) * pitch);
  });
  op.starts[0] = 0;
  for (int64_t scan_index = 0; scan_index < op.scans.count; ++scan_index) {
    op.starts[scan_index + 1] += op.starts[scan_index];
  }
}

}  // namespace dal3d
