// Elementary functions on V: a float on the GPU, a vector of floats on the CPU.
#pragma once

#include "common/dtype.h"
#include "common/scalar.h"
#ifdef DAL3D_LANES
#include "common/vector.h"
#endif

namespace dal3d {
namespace {

constexpr float kLn2 = 0.693147181f;
constexpr float kLog2E = 1.44269504f;
constexpr float kTwoPi = 6.28318531f;
constexpr int32_t kSignBit = INT32_MIN;
constexpr float kRoundingBias = 12582912.f;  // 1.5 * 2^23: adding it drops the fraction

template <class V>
DAL3D_INLINE V abs_value(V x) {
  return from_bits(to_bits(x) & ~kSignBit);
}

// Returns `x`, negated where the sign bit of `sign` is set.
template <class V>
DAL3D_INLINE V xor_sign(V x, V sign) {
  return from_bits(to_bits(x) ^ (to_bits(sign) & kSignBit));
}

// Returns bits that, as unsigned, have the order of `x`. -0 equals 0, and only a NaN gives 0.
template <class V>
DAL3D_INLINE auto to_sort_key(V x) {
  const auto bits = to_bits(x + 0.f);
  return bits ^ (bits >> 31 | kSignBit);
}

// Exact for |x| < 2^22.
template <class V>
DAL3D_INLINE V round_nearest(V x) {
  return (x + kRoundingBias) - kRoundingBias;
}

// Returns x * 2^n for an integer n, where x and the result are normal. Any other n gives an
// unspecified float, not undefined behaviour: a NaN among a cell's logits can hide their maximum.
template <class V>
DAL3D_INLINE V scale_by_exp2(V x, V n) {
  return from_bits(wrapping_add(to_bits(x), to_int(n) << 23));
}

// Exact for |x| < 2^22.
template <class V>
DAL3D_INLINE V round_down(V x) {
  const V nearest = round_nearest(x);
  return nearest > x ? nearest - 1 : nearest;
}

// Returns c0 + x (c1 + x (...)). Bit-identical on all back ends unless kFused.
template <bool kFused, class V, class... Rest>
DAL3D_INLINE V evaluate_polynomial(V x, float c0, Rest... rest) {
  if constexpr (sizeof...(rest) == 0) {
    return splat<V>(c0);
  } else if constexpr (kFused) {
    return mul_add(evaluate_polynomial<kFused>(x, rest...), x, splat<V>(c0));
  } else {
    return evaluate_polynomial<kFused>(x, rest...) * x + c0;
  }
}

// 2^x for -125 <= x <= 127, with relative error 2e-7; exactly 1 at 0. Unspecified for NaN.
template <class V>
DAL3D_INLINE V fast_exp2(V x) {
#ifdef __CUDA_ARCH__
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
#else
  const V integer_part = round_nearest(x);
  const V mantissa = evaluate_polynomial<true>(x - integer_part, 1.f, 0.693146978f, 0.240222421f,
                                               0.0555073374f, 0.00967151281f, 0.00132647272f);
  return scale_by_exp2(mantissa, integer_part);
#endif
}

// log2(x) for normal x > 0, with error 2 ulp + 2e-7; exactly 0 at 1. Unspecified for NaN.
template <class V>
DAL3D_INLINE V fast_log2(V x) {
#ifdef __CUDA_ARCH__
  asm("lg2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
#else
  const auto exponent = (to_bits(abs_value(x)) - to_bits(0.707106781f)) >> 23;
  const V m = from_bits(to_bits(abs_value(x)) - (exponent << 23)) - 1;
  return mul_add(
      m,
      evaluate_polynomial<true>(m, 1.44269477f, -0.721357149f, 0.480939445f, -0.360087213f,
                                0.286707445f, -0.250069066f, 0.236890464f, -0.145744504f),
      to_float(exponent));
#endif
}

// log2(1 + x) for x >= -1. Near 0, where 1 + x would lose x, the relative error is 1e-6.
template <class V>
DAL3D_INLINE V fast_log2p1(V x) {
  const V series = x * evaluate_polynomial<true>(x, kLog2E, -kLog2E / 2, kLog2E / 3);
  return abs_value(x) < 1.f / 64 ? series : fast_log2(clamp_min(1 + x, 0x1p-100f));
}

// An angle of quarter_turns / 4 + rest turns, with integer quarter_turns and |rest| <= 1/8. The two
// parts are ten times as precise as their float sum.
template <class V>
struct SplitAngle {
  V quarter_turns, rest;
  DAL3D_INLINE V to_turns() const { return quarter_turns * 0.25f + rest; }
};

// atan2(y, x) for finite x and y, with error 3e-8 turns; exact on the axes and diagonals.
// Bit-identical on all back ends.
template <class V>
DAL3D_INLINE SplitAngle<V> compute_atan2(V y, V x) {
  const V abs_y = abs_value(y), abs_x = abs_value(x);
  const V max_abs = fast_max(abs_y, abs_x);
  const V ratio = fast_min(abs_y, abs_x) / (max_abs > 0 ? max_abs : splat<V>(1));
  V rest = ratio * evaluate_polynomial<false>(ratio * ratio, 0.159154837f, -0.0530461209f,
                                              0.031745945f, -0.0221362703f, 0.0153460304f,
                                              -0.00889871835f, 0.00347959426f, -0.000645303378f);
  rest = ratio == 1 ? splat<V>(0.125f) : rest;
  V quarter_turns = abs_y > abs_x ? splat<V>(1) : V{};
  rest = abs_y > abs_x ? -rest : rest;
  quarter_turns = to_bits(x) < 0 ? 2 - quarter_turns : quarter_turns;
  return {xor_sign(quarter_turns, y), xor_sign(xor_sign(rest, x), y)};
}

// sin(2 pi u) for |u| <= 1/2, with error 2e-7.
template <class V>
DAL3D_INLINE V compute_sine_turns(V u) {
  const V folded = xor_sign(fast_min(abs_value(u), 0.5f - abs_value(u)), u);
  return folded * evaluate_polynomial<true>(folded * folded, 6.28318516f, -41.341655f, 81.6010041f,
                                            -76.549782f, 39.5367038f);
}

// Decodes the float16 in the low 16 bits of `bits`. Exact.
template <class I>
DAL3D_INLINE auto decode_float16(I bits) {
  const I magnitude_bits = (bits & 0x7fff) << 13;
  const auto value = magnitude_bits >= (0x7c00 << 13)
                         ? from_bits(magnitude_bits | to_bits(kInfinity))
                         : from_bits(magnitude_bits) * 0x1p112f;
  return xor_sign(value, from_bits(bits << 16));
}

DAL3D_INLINE float widen(float x) { return x; }
DAL3D_INLINE float widen(BFloat16 x) { return from_bits(int32_t{x.bits} << 16); }
DAL3D_INLINE float widen(Float16 x) {
#ifdef __CUDA_ARCH__
  float value;
  asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(x.bits));
  return value;
#else
  return decode_float16(int32_t{x.bits});
#endif
}

}  // namespace
}  // namespace dal3d
