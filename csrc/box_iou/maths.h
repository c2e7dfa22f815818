// Branch-free IoU of two rotated boxes. Bit-identical on all back ends.
//
// In a's local frame, a's footprint is |x| <= w, |y| <= h, and by Green's theorem the intersection
// area is the integral of clamp(x, w) d clamp(y, h) along b's boundary. Unlike polygon clipping,
// this has no special cases, so shared edges and corners need no tolerance.
#pragma once

#include "common/oriented_box.h"

namespace dal3d {
namespace {

// Bounding-circle test: true for every overlapping pair, and false for most others.
template <class V>
DAL3D_INLINE auto may_overlap(const OrientedBox<float>& a, const OrientedBox<V>& b) {
  const V x = b.x - a.x, y = b.y - a.y, bounding_radius = b.bounding_radius + a.bounding_radius;
  return x * x + y * y <= bounding_radius * bounding_radius;
}

template <class V>
DAL3D_INLINE V clamp_symmetric(V x, V limit) {
  return fast_min(fast_max(x, -limit), limit);
}

// Returns the power of two that scales `x` to about 1, so that volumes of any size fit float32.
template <class V>
DAL3D_INLINE V compute_unit_scale(V x) {
  return from_bits(2 * to_bits(1.f) - (to_bits(fast_min(x, splat<V>(1e38f))) & to_bits(kInfinity)));
}

// Integrates along the edge from (x, y) to y = y_end. An infinite slope `dx_dy` or `dy_dx` must be
// passed as 0.
template <class V>
DAL3D_INLINE V integrate_edge(V x, V y, V y_end, V dx_dy, V dy_dx, V w, V h) {
  const V y0 = clamp_symmetric(y, h), y1 = clamp_symmetric(y_end, h), dy = y1 - y0;
  const V x0 = x + (y0 - y) * dx_dy, x1 = x0 + dy * dx_dy;
  const V first = clamp_symmetric(x0, w), last = clamp_symmetric(x1, w);
  // clamp(x) ramps from first to last, which integrates like a step at the ramp's midpoint.
  const V step = ((first + last) * 0.5f - x0) * dy_dx;
  return last * dy +
         (first - last) * fast_min(fast_max(step, fast_min(dy, V{})), fast_max(dy, V{}));
}

// Returns a value in [0, 1], and exactly 1 for equal boxes.
template <class V>
DAL3D_INLINE V compute_iou(const OrientedBox<float>& a, const OrientedBox<V>& b) {
  V cos = b.cos * a.cos + b.sin * a.sin, sin = b.sin * a.cos - b.cos * a.sin;
  // A relative rotation below its rounding error is treated as zero.
  const auto is_parallel = abs_value(sin) < 1e-7f, is_perpendicular = abs_value(cos) < 1e-7f;
  const V tan = (is_parallel | is_perpendicular) ? V{} : sin / cos;
  const V cot = (is_parallel | is_perpendicular) ? V{} : cos / sin;
  cos = is_perpendicular ? V{} : is_parallel ? xor_sign(splat<V>(1), cos) : cos;
  sin = is_parallel ? V{} : is_perpendicular ? xor_sign(splat<V>(1), sin) : sin;

  const V scale = compute_unit_scale(fast_max(fast_max(b.half_length, b.half_width),
                                              splat<V>(fast_max(a.half_length, a.half_width))));
  const V w = a.half_length * scale, h = a.half_width * scale;
  const V length = b.half_length * scale, width = b.half_width * scale;
  const V dx = ((b.x - a.x) + (b.x_residual - a.x_residual)) * scale;
  const V dy = ((b.y - a.y) + (b.y_residual - a.y_residual)) * scale;
  const V x = dx * a.cos + dy * a.sin, y = dy * a.cos - dx * a.sin;

  // The integral's terms cancel only up to rounding; the separating axis test gives an exact 0.
  const V c = abs_value(cos), s = abs_value(sin);
  const auto overlaps = may_overlap(a, b) & (abs_value(x) < w + (length * c + width * s)) &
                        (abs_value(y) < h + (length * s + width * c)) &
                        (abs_value(x * cos + y * sin) < length + (w * c + h * s)) &
                        (abs_value(y * cos - x * sin) < width + (w * s + h * c));

  // b's corners, anticlockwise, are its centre + p, + q, - p and - q.
  const V px = length * cos - width * sin, py = length * sin + width * cos;
  const V qx = -(length * cos) - width * sin, qy = width * cos - length * sin;
  const V area = (integrate_edge(x + px, y + py, y + qy, cot, tan, w, h) +
                  integrate_edge(x - px, y - py, y - qy, cot, tan, w, h)) +
                 (integrate_edge(x + qx, y + qy, y - py, -tan, -cot, w, h) +
                  integrate_edge(x - qx, y - qy, y + py, -tan, -cot, w, h));

  const V z_scale = compute_unit_scale(fast_max(b.half_height, splat<V>(a.half_height)));
  const V a_half = a.half_height * z_scale, b_half = b.half_height * z_scale;
  const V z = ((b.z - a.z) + (b.z_residual - a.z_residual)) * z_scale;
  const V height = fast_min(a_half, z + b_half) - fast_max(-a_half, z - b_half);

  const V a_volume = w * h * a_half, b_volume = length * width * b_half;  // 1/8 of each
  const V intersection = fast_min(area * 0.125f * height, fast_min(a_volume, b_volume));
  return (overlaps & (height > 0) & (intersection > 0))
             ? intersection / (a_volume + (b_volume - intersection))
             : V{};
}

}  // namespace
}  // namespace dal3d
