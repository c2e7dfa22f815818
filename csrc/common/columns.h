// Loads a table of any layout and dtype, with one row per lane.
#pragma once

#include "common/maths.h"

namespace dal3d {
namespace {

template <class T>
DAL3D_INLINE Floats widen_lanes(Vector<uint16_t> bits) {
  if constexpr (std::is_same_v<T, BFloat16>) return from_bits(zero_extend(bits) << 16);
#ifdef DAL3D_NATIVE_FLOAT16
  return from_float16(bits);
#else
  return decode_float16(zero_extend(bits));
#endif
}

template <class T>
DAL3D_INLINE Floats load_floats(const T* src, int64_t count = kLanes) {
  if constexpr (std::is_same_v<T, float>) {
    return load<Floats>(src, count);
  } else {
    return widen_lanes<T>(load<Vector<uint16_t>>(src, count));
  }
}

// Loads four adjacent columns of kLanes rows.
template <class T>
DAL3D_INLINE void load_four_columns(const T* src, int64_t row_stride, Floats (&out)[4]) {
  DAL3D_UNROLL
  for (int i = 0; i < 4; ++i) {
    if constexpr (std::is_same_v<T, float>) {
      out[i] = load_runs(src + i * row_stride, 4 * row_stride);
    } else {
      out[i] = widen_lanes<T>(load_runs(&src[i * row_stride].bits, 4 * row_stride));
    }
  }
  transpose_runs(out);
}

// Calls callback(c, v) at least once for each column c, where lane r of v is src[r * row_stride + c
// * column_stride]. `row_count` counts all rows from `src` to the end of the table; lanes beyond it
// are 0.
template <class T, class Callback>
DAL3D_INLINE void load_columns(const T* src, int64_t row_count, int64_t row_stride,
                               int64_t column_count, int64_t column_stride, Callback callback) {
  Floats block[4];
  const bool packed_rows = column_stride == 1 && row_stride > 0;
  if (row_stride == 1 && row_count >= kLanes) {
    for (int64_t c = 0; c < column_count; ++c) callback(c, load_floats(src + c * column_stride));
  } else if (packed_rows && column_count >= 4 && row_count >= kLanes) {
    for (int64_t next = 0; next < column_count; next += 4) {
      const int64_t c = min_value(next, column_count - 4);
      load_four_columns(src + c, row_stride, block);
      DAL3D_UNROLL
      for (int i = 0; i < 4; ++i) callback(c + i, block[i]);
    }
  } else if (packed_rows && row_count >= kLanes + 3) {  // overreads into the next rows
    load_four_columns(src, row_stride, block);
    DAL3D_UNROLL
    for (int i = 0; i < 3; ++i) {
      if (i < column_count) callback(i, block[i]);
    }
  } else {
    for (int64_t c = 0; c < column_count; ++c) {
      Floats v{};
      for (int64_t r = 0; r < min_value<int64_t>(row_count, kLanes); ++r) {
        v[r] = widen(src[r * row_stride + c * column_stride]);
      }
      callback(c, v);
    }
  }
}

}  // namespace
}  // namespace dal3d
