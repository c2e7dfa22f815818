// An axis-aligned bounding rectangle. Consecutive points of a scan are spatially close, so the
// rectangle of a run of points culls most boxes in one test.
#pragma once

#include "common/maths.h"
#ifdef DAL3D_LANES
#include "common/lanes.h"
#endif

namespace dal3d {
namespace {

template <class V>
struct Rect {
  V left, top, right, bottom;  // minimum x and y, then maximum x and y

  static DAL3D_INLINE Rect make_empty() {
    const V infinity = splat<V>(kInfinity);
    return {infinity, infinity, -infinity, -infinity};
  }

  // Expands the rectangle to include (x, y). Ignores NaN.
  DAL3D_INLINE void include(V x, V y) {
    left = x < left ? x : left, right = x > right ? x : right;
    top = y < top ? y : top, bottom = y > bottom ? y : bottom;
  }
};

#ifdef DAL3D_LANES
// Returns the bounding rectangle of all lanes' rectangles.
DAL3D_INLINE Rect<float> merge_lanes(const Rect<Floats>& lanes) {
  const auto take_min = [](Floats a, Floats b) { return a < b ? a : b; };
  const auto take_max = [](Floats a, Floats b) { return a > b ? a : b; };
  return {reduce_lanes(lanes.left, take_min), reduce_lanes(lanes.top, take_min),
          reduce_lanes(lanes.right, take_max), reduce_lanes(lanes.bottom, take_max)};
}
#endif

}  // namespace
}  // namespace dal3d
