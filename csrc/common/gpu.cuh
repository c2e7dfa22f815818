// Launches, shared memory and warp reductions. Kernels may use only what the host harness in
// tests/harness emulates, so they must launch and get shared memory through this header.
#pragma once

#include <cuda_runtime.h>

#include <stdexcept>
#include <string>

#include "common/op.h"

extern __shared__ __align__(16) char dal3d_shared[];

namespace dal3d {
namespace {

constexpr int kWarpSize = 32;
constexpr unsigned kFullMask = 0xffffffff;

inline void check_cuda(cudaError_t status) {
  if (status == cudaSuccess) return;
  std::string message = std::string("CUDA error: ") + cudaGetErrorString(status);
  if (status == cudaErrorNoKernelImageForDevice) {
    message += "; reinstall dal3d with CUDAARCHS unset, or set to this GPU's architecture";
  } else if (status == cudaErrorUnsupportedPtxVersion) {
    message +=
        "; the NVIDIA driver is too old to compile dal3d's PTX for this GPU. Update the driver, or "
        "reinstall dal3d with CUDAARCHS set to this GPU's architecture";
  }
  throw std::runtime_error(message);
}

// Runs kernel(args...) on a one-dimensional grid, with at most 48 KiB of shared memory.
template <class... Parameters, class... Args>
void launch(const Context& context, void (*kernel)(Parameters...), int64_t blocks, int threads,
            size_t shared_bytes, const Args&... args) {
  if (blocks == 0) return;
  if (blocks > INT32_MAX) throw std::length_error("the batch is too large for one GPU launch");
  cudaLaunchConfig_t config{};
  config.gridDim = dim3(blocks);
  config.blockDim = dim3(threads);
  config.dynamicSmemBytes = shared_bytes;
  config.stream = static_cast<cudaStream_t>(context.stream);
  check_cuda(cudaLaunchKernelEx(&config, kernel, args...));
}

template <class T>
void fill_bytes(const Context& context, T* dst, int byte, int64_t count) {
  if (count == 0) return;
  check_cuda(
      cudaMemsetAsync(dst, byte, count * sizeof(T), static_cast<cudaStream_t>(context.stream)));
}

template <class T>
__device__ __forceinline__ T* get_shared_memory() {
  return reinterpret_cast<T*>(dal3d_shared);
}

// Reduces `x` over each aligned group of `group` lanes (a power of two), in a fixed order. The
// whole warp must call it; every lane of a group receives the result.
template <class T, class Combine>
__device__ __forceinline__ T group_reduce(T x, int group, Combine combine) {
  for (int offset = group / 2; offset > 0; offset /= 2) {
    x = combine(x, __shfl_xor_sync(kFullMask, x, offset));
  }
  return x;
}

// Reduces `x` over a block of full warps. `partials` is shared memory for kWarpSize values.
template <class T, class Combine>
__device__ __forceinline__ T block_reduce(T x, T* partials, Combine combine) {
  x = group_reduce(x, kWarpSize, combine);
  if (threadIdx.x % kWarpSize == 0) partials[threadIdx.x / kWarpSize] = x;
  __syncthreads();
  x = partials[0];
  for (unsigned warp = 1; warp < blockDim.x / kWarpSize; ++warp) x = combine(x, partials[warp]);
  __syncthreads();
  return x;
}

}  // namespace
}  // namespace dal3d
