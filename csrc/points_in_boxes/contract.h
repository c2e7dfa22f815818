// Finds the first box that contains each point. A point on a face is inside.
#pragma once

#include "common/boxes.h"
#include "common/scans.h"

namespace dal3d {

struct PointsInBoxes {
  Scans scans;
  Boxes boxes;  // [box_ranges.total], fewer than 2^31
  RowRanges box_ranges;
  int32_t* box_index;  // [points]: relative to the scan's first box; -1 if none
};

}  // namespace dal3d
