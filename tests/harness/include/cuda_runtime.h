// The part of CUDA that dal3d's kernels use, for a host compiler.
#pragma once

#include <cmath>
#include <cstring>
#include <type_traits>

#include "fibers.h"

#define __global__
#define __device__
#define __host__
#define __shared__
#define __grid_constant__
#define __forceinline__ inline
#define __launch_bounds__(...)
#define __align__(n) __attribute__((aligned(n)))
#define CUDART_VERSION 0

struct dim3 {
  unsigned x;
  dim3(unsigned x = 1) : x(x) {}
};
inline dim3 threadIdx, blockIdx, blockDim, gridDim;

struct alignas(16) float4 {
  float x, y, z, w;
};
struct alignas(16) int4 {
  int x, y, z, w;
};

enum cudaError_t {
  cudaSuccess,
  cudaErrorInsufficientDriver,
  cudaErrorNoKernelImageForDevice,
  cudaErrorUnsupportedPtxVersion
};
using cudaStream_t = void*;

struct cudaLaunchConfig_t {
  dim3 gridDim, blockDim;
  size_t dynamicSmemBytes;
  cudaStream_t stream;
};

template <class... Parameters, class... Args>
cudaError_t cudaLaunchKernelEx(const cudaLaunchConfig_t* config, void (*kernel)(Parameters...),
                               const Args&... args) {
  harness::run_grid(config->gridDim.x, config->blockDim.x, config->dynamicSmemBytes,
                    [&] { kernel(args...); });
  return cudaSuccess;
}

inline cudaError_t cudaMemsetAsync(void* dst, int byte, size_t bytes, cudaStream_t) {
  memset(dst, byte, bytes);
  return cudaSuccess;
}

inline const char* cudaGetErrorString(cudaError_t) { return "an error in the harness"; }
inline cudaError_t cudaGetDevice(int* device) { return *device = 0, cudaSuccess; }
inline cudaError_t cudaSetDevice(int) { return cudaSuccess; }
inline cudaError_t cudaDriverGetVersion(int* version) { return *version = 0, cudaSuccess; }

inline void __syncthreads() { harness::sync_block(); }
inline void __syncwarp(unsigned mask = ~0u) { harness::exchange_values(mask, 0); }
inline int __ffs(int x) { return __builtin_ffs(x); }
inline int __clz(int x) { return x ? __builtin_clz(x) : 32; }
inline int __popc(unsigned x) { return __builtin_popcount(x); }

template <class T>
T __shfl_sync(unsigned mask, T value, int lane) {
  uint64_t bits = 0;
  memcpy(&bits, &value, sizeof value);
  memcpy(&value, harness::exchange_values(mask, bits) + lane % 32, sizeof value);
  return value;
}

template <class T>
T __shfl_xor_sync(unsigned mask, T value, int offset) {
  return __shfl_sync(mask, value, threadIdx.x ^ offset);
}

inline unsigned __ballot_sync(unsigned mask, bool vote) {
  const uint64_t* votes = harness::exchange_values(mask, vote);
  unsigned ballot = 0;
  for (int lane = 0; lane < 32; ++lane) ballot |= (mask >> lane & votes[lane] & 1) << lane;
  return ballot;
}

// Fibers switch only at synchronisation points, so plain code is atomic.
#define HARNESS_ATOMIC(name, next)                    \
  template <class T>                                  \
  T name(T* address, std::type_identity_t<T> value) { \
    const T old = *address;                           \
    *address = next;                                  \
    return old;                                       \
  }
HARNESS_ATOMIC(atomicAdd, old + value)
HARNESS_ATOMIC(atomicMin, value < old ? value : old)
HARNESS_ATOMIC(atomicMax, value > old ? value : old)

template <class T>
T atomicCAS(T* address, std::type_identity_t<T> expected, std::type_identity_t<T> value) {
  const T old = *address;
  if (old == expected) *address = value;
  return old;
}
