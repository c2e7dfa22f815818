// Maps a point to its range image pixel. Bit-identical on all back ends.
#pragma once

#include "common/maths.h"
#include "projection/contract.h"

namespace dal3d {
namespace {

// A pixel's key is its minimum (range, point) pair: positive floats have the order of their bits.
using Key = unsigned long long;
constexpr Key kEmptyKey = ~Key{0};

DAL3D_INLINE Key make_key(float range, int64_t point) {
  return Key{bit_cast<uint32_t>(range)} << 32 | point;
}

template <class V>
struct ProjectedPoint {
  decltype(to_int(V{})) pixel;
  V range;
};

template <class V>
DAL3D_INLINE V clamp_index(V x, int32_t size) {
  return fast_min(fast_max(x, V{}), splat<V>(size - 1));
}

DAL3D_INLINE const Projection& get_projection(const Projection& op) { return op; }
DAL3D_INLINE const Projection& get_projection(const TableProjection& op) { return op.projection; }

template <class V>
DAL3D_INLINE auto compute_circle_column(int32_t width, SplitAngle<V> yaw) {
  const V edge = (2 - yaw.quarter_turns) * (width * 0.25f), edge_floor = round_down(edge);
  const V column = edge_floor + round_down((edge - edge_floor) - yaw.rest * to_float(width));
  return to_int(clamp_index(column, width));
}

// `pitch` is in turns.
template <class V>
DAL3D_INLINE auto compute_pixel(const Projection& op, SplitAngle<V> yaw, V pitch) {
  const auto row = to_int(clamp_index(op.top - pitch * op.rows_per_turn, op.height));
  return row * op.width + compute_circle_column(op.width, yaw);
}

template <class V>
DAL3D_INLINE auto compute_pixel(const TableProjection& op, SplitAngle<V> yaw, V pitch) {
  const Projection& projection = op.projection;
  const int32_t width = projection.width;
  const V bin = clamp_index(projection.top - pitch * projection.rows_per_turn, op.bin_count);
  const auto row_start = gather(op.bin_rows, to_int(bin)) * width;
  if (op.columns_per_turn == 0) return row_start + compute_circle_column(width, yaw);
  const V offset = op.centre_yaw - yaw.to_turns();
  const V column = width * 0.5f + (offset - round_nearest(offset)) * op.columns_per_turn;
  const V clamped = fast_min(fast_max(column, V{}), splat<V>(width));
  return clamped == column ? row_start + to_int(clamp_index(column, width)) : -1;
}

template <class Op, class V>
DAL3D_INLINE ProjectedPoint<V> project_point(const Op& op, V x, V y, V z) {
  // `extent` is zero for the origin, and for a point that is not finite.
  const V zero_or_nan = (x - x) + (y - y) + (z - z);
  const V extent =
      zero_or_nan == 0 ? fast_max(fast_max(abs_value(x), abs_value(y)), abs_value(z)) : V{};
  // Scaling by a power of two is exact, and keeps the squares inside float32.
  const V scale = extent > 1e15f    ? splat<V>(0x1p-90f)
                  : extent < 1e-15f ? splat<V>(0x1p90f)
                                    : splat<V>(1);
  const V inverse_scale = from_bits(2 * to_bits(1.f) - to_bits(scale));
  x = extent > 0 ? x * scale : V{};
  y = extent > 0 ? y * scale : V{};
  z = extent > 0 ? z * scale : V{};

  const SplitAngle<V> yaw = compute_atan2(y, x);
  const V xy_squared = x * x + y * y;
  const auto pixel = compute_pixel(op, yaw, compute_atan2(z, square_root(xy_squared)).to_turns());
  return {extent > 0 ? pixel : -1, square_root(xy_squared + z * z) * inverse_scale};
}

}  // namespace
}  // namespace dal3d
