// One thread per point of a batch of scans.
#pragma once

#include "common/gpu.cuh"
#include "common/scans.h"

namespace dal3d {
namespace {

constexpr int kPointBlockSize = 256;

// Returns the grid size for blocks of kPointBlockSize. Every scan gets the largest scan's blocks.
inline int64_t count_point_blocks(const Scans& scans) {
  return scans.count * ceil_div(scans.max_point_count, kPointBlockSize);
}

struct ThreadPoint {
  int64_t scan_index;
  Scan scan;
  int64_t index;  // within the scan; the thread is out of range if index >= scan.count
};

__device__ __forceinline__ ThreadPoint get_thread_point(const Scans& scans) {
  const unsigned blocks_per_scan = ceil_div(scans.max_point_count, kPointBlockSize);
  const unsigned scan_index = blockIdx.x / blocks_per_scan;
  return {scan_index, scans[scan_index],
          int64_t{blockIdx.x % blocks_per_scan} * kPointBlockSize + threadIdx.x};
}

// Loads columns [column, column + 4) of point `index`; `column` is a multiple of 4. Missing columns
// are 0.
__device__ __forceinline__ float4 load_point(const Scan& scan, int64_t index, int64_t column = 0) {
  const float* src = scan.points + index * scan.width + column;
  if (scan.width % 4 == 0 && reinterpret_cast<uintptr_t>(scan.points) % 16 == 0) {
    return *reinterpret_cast<const float4*>(src);
  }
  const auto get_column = [&](int i) { return column + i < scan.width ? src[i] : 0; };
  return {get_column(0), get_column(1), get_column(2), get_column(3)};
}

}  // namespace
}  // namespace dal3d
