// Projects scans into their images and crops them by image boxes. A cell takes the point with the
// minimum ground-plane distance, the first on ties.
#pragma once

#include "common/boxes.h"
#include "common/scans.h"

namespace dal3d {

struct Frustum {
  Scans scans;            // < 2^31 points each; intensity is 0 without a fourth column
  const float* matrices;  // [scans, 3, 4]: LiDAR to image
  int64_t matrix_stride;  // 12, or 0 if all scans share one matrix
  const float* boxes;     // [box_ranges.total, 4]: left, top, right, bottom; [min, max)
  RowRanges box_ranges;
  int32_t size;
  float* crops;  // [box_ranges.total, 2, size, size]: depth and intensity; 0 if empty
};

}  // namespace dal3d
