// Maps a point to image coordinates and to a crop cell. Bit-identical on all back ends.
#pragma once

#include "common/rect.h"
#include "frustum/contract.h"

namespace dal3d {
namespace {

template <class V>
struct CameraPoint {
  V u, v;  // u is NaN for a point that is behind the camera, not finite, or at depth 0
  V depth;
};

// m: [3, 4]
template <class V>
DAL3D_INLINE CameraPoint<V> project_point(const float* m, V x, V y, V z) {
  // Scaling by a power of two is exact, and keeps products inside float32.
  const auto is_huge = fast_max(fast_max(abs_value(x), abs_value(y)), abs_value(z)) > 1e15f;
  const V scale = is_huge ? splat<V>(0x1p-70f) : splat<V>(1);
  x *= scale, y *= scale, z *= scale;
  const V u = (x * m[0] + y * m[1]) + (z * m[2] + scale * m[3]);
  const V v = (x * m[4] + y * m[5]) + (z * m[6] + scale * m[7]);
  const V w = (x * m[8] + y * m[9]) + (z * m[10] + scale * m[11]);
  const V square = x * x + y * y, depth = square_root(square);
  // An infinite coordinate leaves u and w infinite or NaN, so their ratio is NaN.
  return {((w > 0) & (square > 0)) ? u / w : splat<V>(kNan), v / w,
          is_huge ? depth * 0x1p70f : depth};
}

// Returns box `k`, or an empty rectangle if the box has no area or is not finite.
DAL3D_INLINE Rect<float> load_image_box(const Frustum& op, int64_t k) {
  const float* box = op.boxes + 4 * k;
  const float width = box[2] - box[0], height = box[3] - box[1];
  const bool is_valid = width > 0 && width < kInfinity && height > 0 && height < kInfinity;
  return is_valid ? Rect<float>{box[0], box[1], box[2], box[3]} : Rect<float>::make_empty();
}

template <class V>
DAL3D_INLINE auto contains(const Rect<float>& box, V u, V v) {
  return (u >= box.left) & (u < box.right) & (v >= box.top) & (v < box.bottom);
}

// True if `box` contains any point of the rectangle `points`.
template <class V>
DAL3D_INLINE auto intersects(const Rect<float>& box, const Rect<V>& points) {
  return (points.right >= box.left) & (points.left < box.right) & (points.bottom >= box.top) &
         (points.top < box.bottom);
}

// Meaningful if `box` contains (u, v), and in range for any input.
template <class V>
DAL3D_INLINE auto compute_crop_cell(const Rect<float>& box, int32_t size, V u, V v) {
  const auto index = [size](V offset, float side) {
    const V scaled = offset * to_float(size) / side;
    return to_int(scaled > 0 ? fast_min(scaled, splat<V>(size - 1)) : V{});
  };
  return index(v - box.top, box.bottom - box.top) * size +
         index(u - box.left, box.right - box.left);
}

}  // namespace
}  // namespace dal3d
