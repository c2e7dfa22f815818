// Loads the points of a scan on the CPU, one per lane.
#pragma once

#include "common/columns.h"
#include "common/scans.h"

namespace dal3d {
namespace {

// Prefetches ahead of point `index`, for a loop that reads kLanes points per iteration. The
// hardware prefetcher stops at page boundaries.
DAL3D_INLINE void prefetch_points(const Scan& scan, int64_t index) {
  const auto address = reinterpret_cast<uintptr_t>(scan.points + index * scan.width) + 4096;
  DAL3D_UNROLL
  for (int line = 0; line < kLanes / 4; ++line) {
    __builtin_prefetch(reinterpret_cast<const void*>(address + 64 * line));
  }
}

// Loads x, y, z and intensity of the points from `index`. A missing intensity is 0, as are the
// lanes past the end of the scan.
DAL3D_INLINE void load_points(const Scan& scan, int64_t index, Floats (&p)[4]) {
  const float* src = scan.points + index * scan.width;
  int64_t width = scan.width;
  float tail[4 * kLanes];
  if (scan.count - index <= kLanes) {  // three columns would be overread into the next row
    memset(tail, 0, sizeof tail);
    for (int64_t l = 0; l < scan.count - index; ++l) {
      memcpy(tail + 4 * l, src + l * width, min_value<int64_t>(width, 4) * sizeof(float));
    }
    src = tail, width = 4;
  }
  prefetch_points(scan, index);
  load_four_columns(src, width, p);
  if (scan.width == 3) p[3] = Floats{};
}

}  // namespace
}  // namespace dal3d
