// One thread per parameter of a box, so that loads are coalesced.
#pragma once

#include "uncertainty/column.cuh"
#include "variance/maths.h"

namespace dal3d {
namespace {

constexpr int kThreads = 256;

// Shared memory: kThreads floats.
__global__ void __launch_bounds__(kThreads) variance_kernel(const Variance op) {
  const Outputs& in = op.boxes;
  const int parameter_count = in.class_count, parameter = threadIdx.x % parameter_count;
  const int local = threadIdx.x / parameter_count;
  const int64_t offset = int64_t{blockIdx.x} * (kThreads / parameter_count) + local;
  const bool is_valid =
      local < kThreads / parameter_count && offset < in.frame_count * in.cell_count;
  float* variances = get_shared_memory<float>() + threadIdx.x;
  if (is_valid) {
    dispatch_dtype(in.dtype, in.data, [&](const auto* src) {
      src += offset / in.cell_count * in.frame_stride + offset % in.cell_count * in.cell_stride +
             parameter * in.class_stride;
      *variances =
          compute_variance<float>(in.pass_count, op.angle_mask >> parameter & 1,
                                  [&](int64_t t) { return widen(src[t * in.pass_stride]); });
    });
  }
  __syncthreads();
  if (!is_valid || parameter > 0) return;
  float total = 0;
  for (int d = 0; d < parameter_count; ++d) total += variances[d];
  write_cell(op.out, offset, {total, 0});
}

}  // namespace
}  // namespace dal3d
