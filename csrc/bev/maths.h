// Maps a point to its BEV cell. Bit-identical on all back ends.
#pragma once

#include "bev/contract.h"
#include "common/maths.h"

namespace dal3d {
namespace {

constexpr int kSaturationCount = 63;  // points at which a cell's density reaches 1

struct DensityTable {
  float values[kSaturationCount + 1];
};

// Computed on the host for every back end, so that the values are bit-identical.
inline const DensityTable& get_density_table() {
  static const DensityTable table = [] {
    DensityTable result;
    for (int n = 0; n <= kSaturationCount; ++n) {
      result.values[n] = std::log(n + 1.0) / std::log(kSaturationCount + 1.0);
    }
    return result;
  }();
  return table;
}

template <class V>
struct BevPoint {
  decltype(to_int(V{})) cell;  // x * y.cell_count + y; -1 if out of bounds
  decltype(to_int(V{})) slice;
  decltype(to_int(V{})) z_key;  // as unsigned, has the order of z and is never 0
  V height;
};

template <class V>
DAL3D_INLINE BevPoint<V> locate_point(const Bev& op, V x, V y, V z) {
  auto outside = to_int(V{});
  const auto locate_on_axis = [&](const BevAxis& axis, V p) {
    outside = p >= axis.low ? outside : -1;
    outside = p < axis.high ? outside : -1;
    const V quotient = (p - axis.low) / axis.size;
    return to_int(quotient > 0 ? fast_min(quotient, splat<V>(axis.cell_count - 1)) : V{});
  };
  const auto row = locate_on_axis(op.x, x), column = locate_on_axis(op.y, y);
  const auto slice = locate_on_axis(op.z, z);
  // Adding 0 turns -0 into 0, so that heights have the order of their bits.
  return {(row * op.y.cell_count + column) | outside, slice, to_sort_key(z), (z + 0.f) - op.z.low};
}

}  // namespace
}  // namespace dal3d
