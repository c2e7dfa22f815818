// The one call that csrc/common/sort.cu makes to CUB, for a host compiler.
#pragma once

#include <cuda_runtime.h>

#include <algorithm>
#include <numeric>

namespace cub {

struct DeviceRadixSort {
  static cudaError_t SortPairs(void* scratch, size_t& bytes, const uint32_t* keys,
                               uint32_t* sorted_keys, const int32_t* values, int32_t* sorted_values,
                               int count, int begin_bit, int end_bit, cudaStream_t) {
    if (!scratch) return bytes = count * sizeof(int) + 1, cudaSuccess;
    int* order = static_cast<int*>(scratch);
    std::iota(order, order + count, 0);
    std::ranges::stable_sort(order, order + count, {}, [&](int i) {
      return (keys[i] & ((uint64_t{1} << end_bit) - 1)) >> begin_bit;
    });
    for (int i = 0; i < count; ++i) {
      sorted_keys[i] = keys[order[i]];
      sorted_values[i] = values[order[i]];
    }
    return cudaSuccess;
  }
};

}  // namespace cub
