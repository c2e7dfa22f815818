// Reduces each frame's cell scores to one value, and counts its cells per class.
#pragma once

#include "common/op.h"

namespace dal3d {

// class_mean is the mean, over the classes present, of each class's mean score.
enum class Reduction { sum, mean, max, class_mean };

// Sums use float64 and a fixed order. A frame without valid cells gets 0; one with a NaN gets NaN.
struct Aggregate {
  const float* scores;    // [frame_count, cell_count]; >= 0, and 0 where the label is -1
  const int32_t* labels;  // [frame_count, cell_count]; valid in [0, class_count)
  const float* weights;   // [class_count]: a multiplier for each class's scores; or null
  int64_t frame_count, cell_count, class_count;
  Reduction reduction;
  float* values;    // [frame_count]
  int32_t* counts;  // [frame_count, class_count]; may be null except for class_mean
};

}  // namespace dal3d
