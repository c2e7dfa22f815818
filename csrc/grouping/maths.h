// Maps a point to its voxel. Bit-identical on all back ends.
#pragma once

#include "common/maths.h"
#include "grouping/contract.h"

namespace dal3d {
namespace {

template <class V>
struct Voxel {
  using Int = decltype(to_int(V{}));
  Int x, y, z;
  Int valid;  // 0 for a point that belongs to no voxel

  DAL3D_INLINE auto is_same_cell(const Voxel& other) const {
    return ((x ^ other.x) | (y ^ other.y) | (z ^ other.z)) == 0;
  }
};

// Returns a 32-bit key for a cell at any distance. Up to 2^23 the key is floor(quotient). Beyond
// that, quotients are integers and the key is their bit pattern. If the quotient overflows, each
// `p` is its own cell, keyed by the bits of p / 2^128. The three key ranges are disjoint.
template <class V>
DAL3D_INLINE auto compute_cell_key(V quotient, V p) {
  const V distance = abs_value(quotient);
  const V small_quotient = distance <= 0x1p23f ? quotient : V{};
  const auto truncated = to_int(small_quotient);
  // Scales `p` only on overflow, since subnormal products are slow.
  const V scaled = (distance < kInfinity ? V{} : p) * 0x1p-64f * 0x1p-64f;
  const auto large_key = to_bits(distance < kInfinity ? quotient : scaled);
  return distance <= 0x1p23f ? (to_float(truncated) > small_quotient ? truncated - 1 : truncated)
                             : large_key;
}

template <class V>
DAL3D_INLINE Voxel<V> compute_voxel(const Grid& grid, V x, V y, V z) {
  typename Voxel<V>::Int valid = typename Voxel<V>::Int{} - 1;
  const auto locate_on_axis = [&](const Axis& axis, V p) {
    const V quotient = (p - axis.origin) / axis.size;
    const V bounded = grid.bounds_in_cells ? quotient : p;
    valid = bounded >= axis.low ? valid : 0;
    valid = bounded < axis.high ? valid : 0;
    return compute_cell_key(quotient, p);
  };
  return {locate_on_axis(grid.x, x), locate_on_axis(grid.y, y), locate_on_axis(grid.z, z), valid};
}

// U is unsigned. The high bits are the best mixed. Colliding cells separate under another `seed`.
template <class U>
DAL3D_INLINE U hash_cell(U x, U y, U z, uint32_t seed) {
  U hash = (x + seed * 0x9e3779b9u) * 0x85ebca6bu;
  hash = (hash ^ hash >> 15 ^ y) * 0xc2b2ae35u;
  return (hash ^ hash >> 15 ^ z) * 0x9e3779b1u;
}

}  // namespace
}  // namespace dal3d
