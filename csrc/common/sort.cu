// The only use of CUB, which is slow to compile.
#include <cub/device/device_radix_sort.cuh>

#include "common/gpu.cuh"
#include "common/sort.h"

namespace dal3d {

void sort_pairs(const Context& context, const int32_t* keys, const int32_t* values, int64_t count,
                int bits, int32_t* sorted_keys, int32_t* sorted_values) {
  if (count == 0) return;
  size_t bytes = 0;
  const auto sort = [&](void* scratch) {
    check_cuda(cub::DeviceRadixSort::SortPairs(
        scratch, bytes, reinterpret_cast<const uint32_t*>(keys),
        reinterpret_cast<uint32_t*>(sorted_keys), values, sorted_values, static_cast<int>(count), 0,
        bits, static_cast<cudaStream_t>(context.stream)));
  };
  sort(nullptr);  // sets bytes
  sort(context.allocate_scratch<char>(bytes));
}

}  // namespace dal3d
