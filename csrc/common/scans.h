// A batch of point clouds, read in place.
#pragma once

#include "common/op.h"

namespace dal3d {

struct Scan {
  const float* points;  // [count, width], contiguous; x, y and z come first
  int64_t count, width;
  int64_t first;  // points in all preceding scans: the offset into per-point outputs
};

struct Scans {
  const Scan* table;  // [count], on the device; null for one scan, which saves the upload
  Scan single_scan;
  int64_t count;
  int64_t point_count;      // over all scans
  int64_t max_point_count;  // of the largest scan

  DAL3D_INLINE Scan operator[](int64_t i) const { return table ? table[i] : single_scan; }
};

}  // namespace dal3d
