// Maps a point to its column and slot. Bit-identical on all back ends.
#pragma once

#include "common/maths.h"
#include "region_grid/contract.h"

namespace dal3d {
namespace {

template <class V>
DAL3D_INLINE auto is_finite_point(V x, V y) {
  return (abs_value(x) < kInfinity) & (abs_value(y) < kInfinity);
}

// Returns floor(p / size), clamped to +/- kMaxColumn. `p` must not be NaN.
template <class V>
DAL3D_INLINE auto compute_column(V p, float size) {
  const V limit = splat<V>(kMaxColumn);
  return to_int(round_down(fast_min(fast_max(p / size, -limit), limit)));
}

template <class V, class Int, class Mask>
DAL3D_INLINE Int compute_slot(const GridSlots& op, V x, V y, Int frame, Mask valid) {
  const Int column_x = valid ? compute_column(valid ? x : V{}, op.points.size) - op.left : 0;
  const Int column_y = valid ? compute_column(valid ? y : V{}, op.points.size) - op.top : 0;
  return valid ? 1 + (frame * op.width + column_x) * op.height + column_y : 0;
}

}  // namespace
}  // namespace dal3d
