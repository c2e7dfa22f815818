// The primitives of scalar.h on a vector of DAL3D_LANES floats. This is the only file that names
// an instruction set; without x86 intrinsics, compiler vector types give NEON on Arm.
#pragma once

#ifdef __SSE2__
#include <immintrin.h>
#endif

#include <utility>

#include "common/scalar.h"

// DAL3D_X86(op) is the intrinsic for the vector's width, where the processor has that width.
#if DAL3D_LANES == 16 && defined(__AVX512F__)
#define DAL3D_X86(op) _mm512_##op
#elif DAL3D_LANES == 8 && defined(__AVX2__)
#define DAL3D_X86(op) _mm256_##op
#elif DAL3D_LANES == 4 && defined(__SSE2__)
#define DAL3D_X86(op) _mm_##op
#endif

namespace dal3d {
namespace {

constexpr Isa kIsa = Isa::DAL3D_ISA;
constexpr int kLanes = DAL3D_LANES;

template <class T, int N = kLanes>
using Vector [[gnu::vector_size(N * sizeof(T))]] = T;
using Floats = Vector<float>;
using Ints = Vector<int32_t>;  // also a comparison's result: -1 or 0 per lane

// Returns the vector whose lane i is lane(i).
template <class V, class Lane>
DAL3D_INLINE V generate_lanes(Lane lane) {
  V v{};
  for (int i = 0; i < kLanes; ++i) v[i] = lane(i);
  return v;
}

// Only the first `count` lanes access memory, which need not be aligned. Other lanes load as 0.
template <class V, class T>
DAL3D_INLINE V load(const T* src, int64_t count = kLanes) {
  V v{};
  if (count >= kLanes) {
    memcpy(&v, src, sizeof v);
  } else {
    memcpy(&v, src, count * sizeof(T));
  }
  return v;
}

template <class V, class T>
DAL3D_INLINE void store(T* dst, V v, int64_t count = kLanes) {
  if (count >= kLanes) {
    memcpy(dst, &v, sizeof v);
  } else {
    memcpy(dst, &v, count * sizeof(T));
  }
}

DAL3D_INLINE Ints to_bits(Floats x) { return bit_cast<Ints>(x); }
DAL3D_INLINE Floats from_bits(Ints x) { return bit_cast<Floats>(x); }
DAL3D_INLINE Ints to_int(Floats x) { return __builtin_convertvector(x, Ints); }
DAL3D_INLINE Floats to_float(Ints x) { return __builtin_convertvector(x, Floats); }
DAL3D_INLINE Ints wrapping_add(Ints a, Ints b) {
  return bit_cast<Ints>(bit_cast<Vector<uint32_t>>(a) + bit_cast<Vector<uint32_t>>(b));
}
DAL3D_INLINE Ints gather(const int32_t* table, Ints indices) {
  return generate_lanes<Ints>([&](int i) { return table[indices[i]]; });
}
DAL3D_INLINE Floats reciprocal(Floats x) { return 1 / x; }

#ifdef DAL3D_X86
DAL3D_INLINE Floats fast_max(Floats a, Floats b) { return DAL3D_X86(max_ps)(a, b); }
DAL3D_INLINE Floats fast_min(Floats a, Floats b) { return DAL3D_X86(min_ps)(a, b); }
DAL3D_INLINE Floats square_root(Floats x) { return DAL3D_X86(sqrt_ps)(x); }
#else
DAL3D_INLINE Floats fast_max(Floats a, Floats b) { return a > b ? a : b; }
DAL3D_INLINE Floats fast_min(Floats a, Floats b) { return a < b ? a : b; }
DAL3D_INLINE Floats square_root(Floats x) {
  return generate_lanes<Floats>([&](int i) { return sqrtf(x[i]); });
}
#endif

#if defined(DAL3D_X86) && DAL3D_LANES == 16  // single-instruction overloads of maths.h
DAL3D_INLINE Floats round_nearest(Floats x) { return _mm512_roundscale_ps(x, 8); }
DAL3D_INLINE Floats round_down(Floats x) { return _mm512_roundscale_ps(x, 9); }
DAL3D_INLINE Floats scale_by_exp2(Floats x, Floats n) { return _mm512_scalef_ps(x, n); }
#endif

DAL3D_INLINE Floats clamp_min(Floats x, float bound) { return fast_max(splat<Floats>(bound), x); }

DAL3D_INLINE Floats mul_add(Floats a, Floats b, Floats c) {
#if defined(DAL3D_X86) && defined(__FMA__)
  return DAL3D_X86(fmadd_ps)(a, b, c);
#else
  return generate_lanes<Floats>([&](int i) { return mul_add(a[i], b[i], c[i]); });
#endif
}

DAL3D_INLINE Ints zero_extend(Vector<uint16_t> x) {
#if defined(DAL3D_X86) && DAL3D_LANES == 16
  return bit_cast<Ints>(_mm512_cvtepu16_epi32(bit_cast<__m256i>(x)));
#elif defined(DAL3D_X86) && DAL3D_LANES == 8
  return bit_cast<Ints>(_mm256_cvtepu16_epi32(bit_cast<__m128i>(x)));
#else
  return __builtin_convertvector(x, Ints);
#endif
}

#if defined(DAL3D_X86) && DAL3D_LANES > 4
#define DAL3D_NATIVE_FLOAT16
DAL3D_INLINE Floats from_float16(Vector<uint16_t> x) {
  return DAL3D_X86(cvtph_ps)(bit_cast<Vector<long long, kLanes / 4>>(x));
}
#endif

// Gathers runs of four elements that begin at start(0), start(1), ...
template <class Start>
DAL3D_INLINE Floats gather_runs(Start start) {
#if defined(DAL3D_X86) && DAL3D_LANES == 16
  __m512 v = _mm512_broadcast_f32x4(_mm_loadu_ps(start(0)));
  v = _mm512_mask_broadcast_f32x4(v, 0x00f0, _mm_loadu_ps(start(1)));
  v = _mm512_mask_broadcast_f32x4(v, 0x0f00, _mm_loadu_ps(start(2)));
  return _mm512_mask_broadcast_f32x4(v, 0xf000, _mm_loadu_ps(start(3)));
#elif defined(DAL3D_X86) && DAL3D_LANES == 8
  return _mm256_loadu2_m128(start(1), start(0));
#else
  return generate_lanes<Floats>([&](int i) { return start(i / 4)[i % 4]; });
#endif
}

// Gathers runs of four elements that begin `stride` elements apart.
DAL3D_INLINE Floats load_runs(const float* src, int64_t stride) {
  return gather_runs([&](int run) { return src + run * stride; });
}

DAL3D_INLINE Vector<uint16_t> load_runs(const uint16_t* src, int64_t stride) {
  Vector<uint64_t, kLanes / 4> runs{};
  DAL3D_UNROLL
  for (int i = 0; i < kLanes / 4; ++i) runs[i] = load<uint64_t>(src + i * stride);
  return bit_cast<Vector<uint16_t>>(runs);
}

// In each run of four lanes, selects lanes I0 to I3 from that run of `a` (0-3) and `b` (4-7).
template <int I0, int I1, int I2, int I3>
DAL3D_INLINE Floats shuffle_runs(Floats a, Floats b) {
  return [&]<int... L>(std::integer_sequence<int, L...>) {
    constexpr int indices[] = {I0, I1, I2, I3};
    return __builtin_shufflevector(
        a, b, (indices[L % 4] / 4 * kLanes + L / 4 * 4 + indices[L % 4] % 4)...);
  }(std::make_integer_sequence<int, kLanes>());
}

// Transposes the 4x4 block that each run of four lanes forms across v[0..3].
DAL3D_INLINE void transpose_runs(Floats (&v)[4]) {
  const Floats low01 = shuffle_runs<0, 4, 1, 5>(v[0], v[1]);
  const Floats high01 = shuffle_runs<2, 6, 3, 7>(v[0], v[1]);
  const Floats low23 = shuffle_runs<0, 4, 1, 5>(v[2], v[3]);
  const Floats high23 = shuffle_runs<2, 6, 3, 7>(v[2], v[3]);
  v[0] = shuffle_runs<0, 1, 4, 5>(low01, low23);
  v[1] = shuffle_runs<2, 3, 6, 7>(low01, low23);
  v[2] = shuffle_runs<0, 1, 4, 5>(high01, high23);
  v[3] = shuffle_runs<2, 3, 6, 7>(high01, high23);
}

}  // namespace
}  // namespace dal3d
