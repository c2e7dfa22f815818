// Masked and cross-lane vector operations. A `mask` is the result of a vector comparison.
#pragma once

#include "common/vector.h"

namespace dal3d {
namespace {

DAL3D_INLINE Ints make_lane_indices() {
  return []<int... L>(std::integer_sequence<int, L...>) {
    return Ints{L...};
  }(std::make_integer_sequence<int, kLanes>());
}

// Loads `count` booleans as a mask, which is false in the other lanes.
DAL3D_INLINE Ints load_mask(const bool* src, int64_t count) {
  return zero_extend(
             __builtin_convertvector(load<Vector<uint8_t>>(src, count), Vector<uint16_t>)) != 0;
}

// Returns one bit per lane of `mask`, for the first `count` lanes.
DAL3D_INLINE unsigned to_bitmask(Ints mask, int64_t count = kLanes) {
#if defined(DAL3D_X86) && DAL3D_LANES == 16
  const unsigned lanes = _mm512_movepi32_mask(bit_cast<__m512i>(mask));
#elif defined(DAL3D_X86)
  const unsigned lanes = DAL3D_X86(movemask_ps)(from_bits(mask));
#else
  unsigned lanes = 0;
  for (int l = 0; l < kLanes; ++l) lanes |= mask[l] & 1 << l;
#endif
  return count >= kLanes ? lanes : lanes & ((1u << count) - 1);
}

template <class Callback>
DAL3D_INLINE void for_each_lane(unsigned lanes, Callback callback) {
  for (; lanes; lanes &= lanes - 1) callback(__builtin_ctz(lanes));
}

// Stores the lanes of `v` selected by `mask` contiguously, and returns their count. May write all
// kLanes elements of `dst`.
DAL3D_INLINE int compress_store(int32_t* dst, Ints v, Ints mask) {
  const unsigned lanes = to_bitmask(mask);
#if defined(DAL3D_X86) && DAL3D_LANES == 16
  store(dst, _mm512_maskz_compress_epi32(lanes, bit_cast<__m512i>(v)));
  return __builtin_popcount(lanes);
#elif defined(DAL3D_X86) && DAL3D_LANES == 8
  const uint64_t bytes = _pdep_u64(lanes, 0x0101010101010101) * 0xff;
  const __m128i order = _mm_cvtsi64_si128(_pext_u64(0x0706050403020100, bytes));
  store(dst, _mm256_permutevar8x32_epi32(bit_cast<__m256i>(v), _mm256_cvtepu8_epi32(order)));
  return __builtin_popcount(lanes);
#else
  int count = 0;
  DAL3D_UNROLL
  for (int l = 0; l < kLanes; ++l) {
    store(dst + count, int32_t{v[l]});
    count += lanes >> l & 1;
  }
  return count;
#endif
}

DAL3D_INLINE int compress_store(float* dst, Floats v, Ints mask) {
  return compress_store(reinterpret_cast<int32_t*>(dst), to_bits(v), mask);
}

// Reduces all lanes of `x` with `combine`, in a fixed order.
template <int kDistance = kLanes / 2, class Combine>
DAL3D_INLINE float reduce_lanes(Floats x, Combine combine) {
  if constexpr (kDistance == 0) {
    return x[0];
  } else {
    const Floats partners = [&]<int... L>(std::integer_sequence<int, L...>) {
      return __builtin_shufflevector(x, x, (L ^ kDistance)...);
    }(std::make_integer_sequence<int, kLanes>());
    return reduce_lanes<kDistance / 2>(combine(x, partners), combine);
  }
}

// Returns the inclusive prefix sum over the lanes of `x`.
template <int kDistance = 1>
DAL3D_INLINE Ints inclusive_scan(Ints x) {
  if constexpr (kDistance == kLanes) {
    return x;
  } else {
    const Ints shifted = [&]<int... L>(std::integer_sequence<int, L...>) {
      return __builtin_shufflevector(Ints{}, x, (kLanes + L - kDistance)...);
    }(std::make_integer_sequence<int, kLanes>());
    return inclusive_scan<2 * kDistance>(x + shifted);
  }
}

// Gathers the first four columns of the rows that start at row(0), ..., row(kLanes - 1).
template <class Row>
DAL3D_INLINE void gather_four_columns(Row row, Floats (&out)[4]) {
  DAL3D_UNROLL
  for (int i = 0; i < 4; ++i) out[i] = gather_runs([&](int run) { return row(4 * run + i); });
  transpose_runs(out);
}

}  // namespace
}  // namespace dal3d
