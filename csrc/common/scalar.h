// The primitives of per-element maths on one float, as a GPU thread uses them. vector.h overloads
// the same names for vectors, so one template serves both.
//
// Everything here and in the headers built on it has internal linkage, because each is compiled
// once per instruction set. The build never contracts a * b + c, so that floats which become
// indices agree on all back ends; mul_add requests the fused form where the last bits may differ.
#pragma once

#include <cmath>
#include <cstring>

#include "common/op.h"

namespace dal3d {
namespace {

constexpr float kInfinity = INFINITY;
constexpr float kNan = NAN;

template <class To, class From>
DAL3D_INLINE To bit_cast(From src) {
  static_assert(sizeof(To) == sizeof(From));
  To dst;
  memcpy(&dst, &src, sizeof dst);
  return dst;
}

template <class V>
DAL3D_INLINE V splat(float x) {
  return x - V{};
}

DAL3D_INLINE int32_t to_bits(float x) { return bit_cast<int32_t>(x); }
DAL3D_INLINE float from_bits(int32_t x) { return bit_cast<float>(x); }
DAL3D_INLINE int32_t to_int(float x) { return static_cast<int32_t>(x); }  // x must fit
DAL3D_INLINE float to_float(int32_t x) { return static_cast<float>(x); }
DAL3D_INLINE int32_t wrapping_add(int32_t a, int32_t b) { return uint32_t(a) + uint32_t(b); }
DAL3D_INLINE int32_t gather(const int32_t* table, int32_t index) { return table[index]; }
DAL3D_INLINE float square_root(float x) { return sqrtf(x); }

// If an argument is NaN, fast_max and fast_min may return either argument.
DAL3D_INLINE float fast_max(float a, float b) {
#ifdef __CUDA_ARCH__
  return fmaxf(a, b);
#else
  return max_value(a, b);
#endif
}

DAL3D_INLINE float fast_min(float a, float b) {
#ifdef __CUDA_ARCH__
  return fminf(a, b);
#else
  return min_value(a, b);
#endif
}

// Propagates a NaN in `x`.
DAL3D_INLINE float clamp_min(float x, float bound) {
#if __CUDA_ARCH__ >= 800
  asm("max.NaN.f32 %0, %0, %1;" : "+f"(x) : "f"(bound));
  return x;
#else
  return max_value(bound, x);
#endif
}

DAL3D_INLINE float mul_add(float a, float b, float c) {
#if defined(__CUDA_ARCH__) || defined(__FP_FAST_FMAF)
  return fmaf(a, b, c);
#else
  return a * b + c;
#endif
}

// Within 1 ulp, for normal x.
DAL3D_INLINE float reciprocal(float x) {
#ifdef __CUDA_ARCH__
  asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
#else
  return 1 / x;
#endif
}

}  // namespace
}  // namespace dal3d
