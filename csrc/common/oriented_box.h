// An oriented box with precomputed sine, cosine and half extents. Bit-identical on all back ends.
#pragma once

#include "common/boxes.h"
#include "common/maths.h"

namespace dal3d {
namespace {

template <class V>
struct alignas(max_value<size_t>(sizeof(V), 16)) OrientedBox {
  V x, y, z;
  V bounding_radius;                     // around (x, y); NaN if the box is empty
  V x_residual, y_residual, z_residual;  // the error of rounding the centre to float32
  V cos, sin;
  V half_length, half_width, half_height;
};

DAL3D_INLINE OrientedBox<float> make_empty_box() { return {0, 0, 0, kNan, 0, 0, 0, 1, 0, 1, 1, 1}; }

// Sets box.cos and box.sin from any finite `yaw`, with error 1e-7 for |yaw| <= 1e8 radians.
DAL3D_INLINE void set_yaw(OrientedBox<float>& box, double yaw) {
  constexpr double kRoundingBias64 = 0x1.8p52;  // adding it rounds to an integer in the low bits
  const double quarter_turns = fabs(yaw) < 1e15 ? yaw * 0.63661977236758134 : 0;
  const double shifted = quarter_turns + kRoundingBias64;
  const auto quadrant = static_cast<int32_t>(bit_cast<int64_t>(shifted));
  const auto r =
      static_cast<float>((quarter_turns - (shifted - kRoundingBias64)) * 1.5707963267948966);
  const float square = r * r;
  const int32_t sin = to_bits(
      r + r * square *
              evaluate_polynomial<false>(square, -1.f / 6, 1.f / 120, -1.f / 5040, 1.f / 362880));
  const int32_t cos = to_bits(evaluate_polynomial<false>(square, 1.f, -0.5f, 1.f / 24, -1.f / 720,
                                                         1.f / 40320, -1.f / 3628800));
  const int32_t swap = (sin ^ cos) & -(quadrant & 1);  // avoids an unpredictable branch
  box.cos = from_bits(cos ^ swap ^ (((quadrant & 3) + 1) & 2) << 30);
  box.sin = from_bits(sin ^ swap ^ (quadrant & 2) << 30);
}

template <class T>
DAL3D_INLINE OrientedBox<float> load_box(const T* row, bool is_bev) {
  const T z = is_bev ? 0 : row[2];
  OrientedBox<float> s;
  s.x = row[0], s.y = row[1], s.z = z;
  s.x_residual = row[0] - s.x, s.y_residual = row[1] - s.y, s.z_residual = z - s.z;
  s.half_length = row[3] / 2, s.half_width = row[4] / 2, s.half_height = is_bev ? 1 : row[5] / 2;
  set_yaw(s, row[6]);
  // The margin covers rounding error and underflow of the squares.
  const float radius = square_root(s.half_length * s.half_length + s.half_width * s.half_width);
  s.bounding_radius =
      (radius + abs_value(s.x_residual) + abs_value(s.y_residual)) * 1.00001f + 1e-18f;
  const float zero_or_nan = (s.x * 0 + s.y * 0 + s.z * 0) + static_cast<float>(row[6] * 0) +
                            (s.half_length * 0 + s.half_width * 0 + s.half_height * 0);
  const bool is_valid =
      zero_or_nan == 0 && s.half_length > 0 && s.half_width > 0 && s.half_height > 0;
  return is_valid ? s : make_empty_box();
}

DAL3D_INLINE OrientedBox<float> load_box(const Boxes& boxes, int64_t row) {
  const int64_t offset = row * boxes.width;
  return boxes.is_float64 ? load_box(static_cast<const double*>(boxes.rows) + offset, boxes.is_bev)
                          : load_box(static_cast<const float*>(boxes.rows) + offset, boxes.is_bev);
}

}  // namespace
}  // namespace dal3d
