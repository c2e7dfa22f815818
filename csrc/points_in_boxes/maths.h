// Point-in-box tests. Identical on all back ends.
#pragma once

#include "common/oriented_box.h"
#include "common/rect.h"
#include "points_in_boxes/contract.h"

namespace dal3d {
namespace {

// False for an empty `box`, and true for any other that contains a point of `rect`.
template <class V>
DAL3D_INLINE auto may_intersect(const OrientedBox<V>& box, const Rect<float>& rect) {
  return (rect.left - box.x <= box.bounding_radius) & (box.x - rect.right <= box.bounding_radius) &
         (rect.top - box.y <= box.bounding_radius) & (box.y - rect.bottom <= box.bounding_radius);
}

// `box` must not be empty. False for a point that is not finite.
template <class V>
DAL3D_INLINE auto contains(const OrientedBox<float>& box, V x, V y, V z) {
  const V dx = (x - box.x) - box.x_residual, dy = (y - box.y) - box.y_residual;
  return (abs_value(dx * box.cos + dy * box.sin) <= box.half_length) &
         (abs_value(dy * box.cos - dx * box.sin) <= box.half_width) &
         (abs_value((z - box.z) - box.z_residual) <= box.half_height);
}

}  // namespace
}  // namespace dal3d
