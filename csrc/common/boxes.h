// Tables of boxes, read in place.
#pragma once

#include "common/op.h"

namespace dal3d {

// A row starts with x, y, z, length, width, height, yaw. A box that is not finite, or that has a
// side <= 0, is empty: it overlaps no box and contains no point.
struct Boxes {
  const void* rows;  // [boxes, width], contiguous
  int64_t width;
  bool is_float64;  // preserves the precision of world coordinates; else float32
  bool is_bev;      // z and height are ignored
};

// The range of table rows that belongs to each scan of a batch.
struct RowRanges {
  const int64_t* offsets;  // [scans + 1], on the device; null if every scan has rows_per_scan
  int64_t rows_per_scan, total;

  DAL3D_INLINE int64_t begin(int64_t scan) const {
    return offsets ? offsets[scan] : scan * rows_per_scan;
  }
  DAL3D_INLINE int64_t end(int64_t scan) const { return begin(scan + 1); }
};

}  // namespace dal3d
