// Greedy non-maximum suppression: in order of score, a box is kept unless its IoU with a box that
// is already kept is above the threshold.
#pragma once

#include "common/boxes.h"

namespace dal3d {

struct Nms {
  Boxes boxes;  // [frame_count, count]
  // [frame_count, count]: box indices by descending score. On the CPU it may be null, and the
  // kernel then sorts.
  const int64_t* order;
  const float* scores;  // [frame_count, count], sorted if there is an `order`; -inf and NaN exclude
  int64_t frame_count, count;
  float threshold;       // >= 0
  int64_t* kept;         // [frame_count, count]: by descending score, padded with -1
  int64_t* kept_counts;  // [frame_count]
};

}  // namespace dal3d
