// Definitions shared by all operators. An operator is a plain struct of arguments, declared in its
// directory's contract.h, for which cpu.cpp defines run_cpu and cuda.cu defines run_gpu.
#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>

#ifdef __CUDACC__
#define DAL3D_INLINE __host__ __device__ __forceinline__
#define DAL3D_UNROLL _Pragma("unroll")
#else
#define DAL3D_INLINE inline __attribute__((always_inline))
#ifdef DAL3D_LANES
#define DAL3D_UNROLL _Pragma("GCC unroll 32")
#else
#define DAL3D_UNROLL
#endif
#endif

namespace dal3d {

// wide_avx2 is the 16-lane source compiled for AVX2. Only the test build has it.
enum class Isa { baseline, avx2, avx512, wide_avx2 };

struct Context {
  int threads;   // CPU only
  void* stream;  // GPU only
  std::function<void*(size_t)> allocate;

  // Returns uninitialised, 64-byte aligned memory on the operator's device, valid until the
  // operator returns. It can throw, so call it outside parallel regions.
  template <class T>
  T* allocate_scratch(int64_t count) const {
    return static_cast<T*>(allocate(count * sizeof(T)));
  }
};

template <Isa, class Op>
void run_cpu(const Op&, const Context&);

template <class Op>
void run_gpu(const Op&, const Context&);

DAL3D_INLINE constexpr int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }
DAL3D_INLINE constexpr int64_t round_up(int64_t a, int64_t b) { return ceil_div(a, b) * b; }

template <class T>
DAL3D_INLINE constexpr T min_value(T a, T b) {
  return a < b ? a : b;
}

template <class T>
DAL3D_INLINE constexpr T max_value(T a, T b) {
  return a > b ? a : b;
}

}  // namespace dal3d
