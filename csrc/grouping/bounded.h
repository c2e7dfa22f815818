// Grouping on the CPU for a bounded grid, whose cells have 31-bit keys. Comparing keys is so cheap
// that one pass over a hash table beats the rounds of cpu.cpp, and the table is sized by
// max_voxels.
#pragma once

#include <bit>

#include "common/lanes.h"
#include "common/points.h"
#include "grouping/maths.h"

namespace dal3d {
namespace {

constexpr int64_t kKeyBlockPoints = 1024;

inline bool has_small_keys(const Grid& grid) {
  return grid.bounds_in_cells && grid.x.low == 0 && grid.y.low == 0 && grid.z.low == 0 &&
         double{grid.x.high} * grid.y.high * grid.z.high < 0x1p31;
}

// Writes the key of each point of the block at `begin`, or -1, to keys: [scan.count].
inline void compute_keys(const Grid grid, const Scan scan, int64_t begin, int32_t* keys) {
  for (int64_t i = begin; i < min_value(begin + kKeyBlockPoints, scan.count); i += kLanes) {
    Floats p[4];
    load_points(scan, i, p);
    Ints key{}, valid = Ints{} - 1;
    const auto add_axis = [&](const Axis& axis, Floats coordinate) {
      const Floats quotient = (coordinate - axis.origin) / axis.size;
      valid &= (quotient >= 0) & (quotient < axis.high);
      key = key * to_int(axis.high) + to_int(from_bits(to_bits(quotient) & valid));
    };
    add_axis(grid.x, p[0]), add_axis(grid.y, p[1]), add_axis(grid.z, p[2]);
    store(keys + i, key | ~valid, scan.count - i);
  }
}

// Replaces keys: [count] with voxel indices, and returns the voxel count.
// table: [slot_count], a power of two above the voxel count; voxel_keys: [voxel count + 2].
inline int64_t index_keys(int32_t* keys, int64_t count, uint32_t max_voxels, int32_t* table,
                          int64_t slot_count, int32_t* voxel_keys) {
  memset(table, 0, slot_count * sizeof *table);  // an entry is a voxel index + 1
  voxel_keys[0] = 0;
  const int shift = 32 - std::countr_zero<uint64_t>(slot_count);
  constexpr int kPrefetchDistance = 16;
  uint32_t voxel_count = 0;
  for (int32_t* block = keys; block < keys + count; block += kKeyBlockPoints) {
    int32_t points[kKeyBlockPoints + kLanes], slots[kKeyBlockPoints + kLanes + kPrefetchDistance];
    const int block_size = min_value(kKeyBlockPoints, keys + count - block);
    int valid_count = 0;
    for (int i = 0; i < block_size; i += kLanes) {
      const Ints key = load<Ints>(block + i, block_size - i), point = make_lane_indices() + i;
      const Ints valid = (key >= 0) & (point < block_size);
      if (!to_bitmask(valid)) continue;
      using Unsigned = Vector<uint32_t>;
      compress_store(slots + valid_count,
                     Ints(hash_cell(Unsigned(key), Unsigned{}, Unsigned{}, 0) >> shift), valid);
      valid_count += compress_store(points + valid_count, point, valid);
    }
    memset(slots + valid_count, 0, kPrefetchDistance * sizeof *slots);
    for (int i = 0; i < valid_count; ++i) {
      __builtin_prefetch(table + slots[i + kPrefetchDistance]);
      int32_t& point = block[points[i]];
      const int32_t key = point;
      int64_t slot = slots[i];
      uint32_t entry = table[slot];
      // The only branch is on a collision: whether a voxel is new is unpredictable.
      while (__builtin_expect(((voxel_keys[entry] ^ key) & -(entry != 0)) != 0, 0)) {
        slot = (slot + 1) & (slot_count - 1), entry = table[slot];
      }
      voxel_keys[voxel_count + 1] = key;
      const uint32_t is_new = (entry == 0) & (voxel_count < max_voxels);
      voxel_count += is_new;
      entry |= voxel_count & -is_new;
      table[slot] = entry;
      point = entry - 1;
    }
  }
  return voxel_count;
}

}  // namespace
}  // namespace dal3d
