// The GPU's Column (see maths.h): `group_size` adjacent lanes share a cell, with its classes
// interleaved among them.
#pragma once

#include "common/gpu.cuh"
#include "uncertainty/maths.h"

namespace dal3d {
namespace {

// A thread's slots: registers, or for kSlots = 0 any number in global memory.
template <int kSlots>
struct Slots {
  float values[kSlots];
  __device__ __forceinline__ float& operator[](int k) { return values[k]; }
  __device__ __forceinline__ constexpr int size() const { return kSlots; }
};

template <>
struct Slots<0> {
  float* values;  // [count, kWarpSize], offset to this lane
  int count;
  __device__ __forceinline__ float& operator[](int k) { return values[k * kWarpSize]; }
  __device__ __forceinline__ int size() const { return count; }
};

// Returns the number of lanes needed to store `class_count` classes with `slots` per lane.
inline int choose_group_size(int64_t class_count, int slots) {
  int group_size = 1;
  while (group_size < kWarpSize && group_size * slots < class_count) group_size *= 2;
  return group_size;
}

template <int kSlots>
struct ThreadColumn {
  int group_size, lane_in_group;
  Slots<kSlots> xs, sums;

  __device__ __forceinline__ float& x(int k) { return xs[k]; }
  __device__ __forceinline__ float& sum(int k) { return sums[k]; }
  __device__ __forceinline__ int get_class(int k) { return k * group_size + lane_in_group; }
  __device__ __forceinline__ float get_slot(float label) {
    return (label - lane_in_group) * from_bits(2 * to_bits(1.f) - to_bits(to_float(group_size)));
  }

  template <class F>
  __device__ __forceinline__ void for_each_slot(F f) {
    DAL3D_UNROLL
    for (int k = 0; k < xs.size(); ++k) f(k);
  }

  template <class F>
  __device__ __forceinline__ float reduce_max(F f) {
    float maximum = -kInfinity;
    for_each_slot([&](int k) { maximum = fast_max(maximum, f(k)); });
    return group_reduce(maximum, group_size, [](float a, float b) { return fast_max(a, b); });
  }

  template <class F>
  __device__ __forceinline__ float find_first(F f) {
    int slot = xs.size();
    for_each_slot([&](int k) { slot = f(xs.size() - 1 - k) ? xs.size() - 1 - k : slot; });
    return group_reduce(get_class(slot), group_size, [](int a, int b) { return min_value(a, b); });
  }

  template <class F>
  __device__ __forceinline__ SumPair<float> sum_pair(F f) {
    KahanSum<float> first_sum, second_sum;
    for_each_slot([&](int k) {
      if constexpr (kSlots > 0) return f(k, first_sum.sum, second_sum.sum);
      SumPair<float> terms{};  // long sums need compensated summation
      f(k, terms.first, terms.second);
      first_sum.add(terms.first);
      second_sum.add(terms.second);
    });
    const auto add = [](float a, float b) { return a + b; };
    return {group_reduce(first_sum.sum, group_size, add),
            group_reduce(second_sum.sum, group_size, add)};
  }

  // Loads a pass whose class c is src[c * stride]. Unused slots get `padding`.
  template <class T, class Index>
  __device__ __forceinline__ void read(const T* src, Index stride, int class_count, float padding) {
    const int filled_count =
        (class_count - lane_in_group + group_size - 1) >> (__ffs(group_size) - 1);
    src += lane_in_group * stride;
    stride *= group_size;
    for_each_slot([&](int k) { xs[k] = k < filled_count ? widen(*src) : padding, src += stride; });
  }
};

}  // namespace
}  // namespace dal3d
