// Intersection over union of each box of a with each box of b, frame by frame.
#pragma once

#include "common/boxes.h"

namespace dal3d {

struct BoxIou {
  Boxes a, b;  // [frame_count, row_count] and [frame_count, column_count]
  int64_t frame_count, row_count, column_count;
  float* iou;  // [frame_count, row_count, column_count]
};

}  // namespace dal3d
