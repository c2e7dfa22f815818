// One block per frame.
#pragma once

#include "aggregate/maths.h"
#include "common/gpu.cuh"

namespace dal3d {
namespace {

// Calls callback(score, label) for each of this thread's valid cells.
template <class Callback>
__device__ __forceinline__ void for_each_valid_cell(const Aggregate& op, Callback callback) {
  const float* scores = op.scores + blockIdx.x * op.cell_count;
  const int32_t* labels = op.labels + blockIdx.x * op.cell_count;
  const auto visit_cell = [&](float score, int32_t label) {
    if (is_valid_label(op, label)) callback(score, label);
  };
  const auto addresses =
      reinterpret_cast<uintptr_t>(op.scores) | reinterpret_cast<uintptr_t>(op.labels);
  if (op.cell_count % 4 == 0 && addresses % 16 == 0) {
#pragma unroll 4
    for (int64_t i = threadIdx.x; i < op.cell_count / 4; i += blockDim.x) {
      const float4 s = reinterpret_cast<const float4*>(scores)[i];
      const int4 l = reinterpret_cast<const int4*>(labels)[i];
      visit_cell(s.x, l.x), visit_cell(s.y, l.y), visit_cell(s.z, l.z), visit_cell(s.w, l.w);
    }
  } else {
    for (int64_t i = threadIdx.x; i < op.cell_count; i += blockDim.x) {
      visit_cell(scores[i], labels[i]);
    }
  }
}

// Shared memory: kWarpSize doubles, then the class counts if `shared_counts`.
__global__ void __launch_bounds__(1024) aggregate_kernel(const Aggregate op, bool shared_counts) {
  double* partials = get_shared_memory<double>();
  int32_t* counts = nullptr;
  double present_class_count = 0;
  if (op.counts) {
    int32_t* result = op.counts + blockIdx.x * op.class_count;
    counts = shared_counts ? reinterpret_cast<int32_t*>(partials + kWarpSize) : result;
    for (int c = threadIdx.x; c < op.class_count; c += blockDim.x) counts[c] = 0;
    __syncthreads();
    int32_t run_label = 0, run_length = 0;  // one atomic per run of equal labels
    for_each_valid_cell(op, [&](float, int32_t label) {
      if (label != run_label && run_length > 0) {
        atomicAdd(counts + run_label, run_length), run_length = 0;
      }
      run_label = label, ++run_length;
    });
    if (run_length > 0) atomicAdd(counts + run_label, run_length);
    __syncthreads();
    for (int c = threadIdx.x; c < op.class_count; c += blockDim.x) {
      present_class_count += counts[c] > 0;
      if (shared_counts) result[c] = counts[c];
    }
  }
  const bool by_class = op.reduction == Reduction::class_mean;
  double sum = 0;
  float maximum = 0;
  int cell_count = 0;
  for_each_valid_cell(op, [&](float score, int32_t label) {
    score *= compute_factor(op, label, by_class ? counts[label] : 1);
    sum += score, maximum = fast_max(maximum, score), ++cell_count;
  });
  const auto add = [](double a, double b) { return a + b; };
  sum = block_reduce(sum, partials, add);
  const double term_count =
      block_reduce(by_class ? present_class_count : cell_count, partials, add);
  maximum =
      block_reduce<double>(maximum, partials, [](double a, double b) { return max_value(a, b); });
  if (threadIdx.x == 0) {
    op.values[blockIdx.x] = finalize_reduction(op.reduction, sum, maximum, term_count);
  }
}

}  // namespace
}  // namespace dal3d
