// Reduces the cells of each region: their number, scores, classes and features.
#pragma once

#include "aggregate/contract.h"
#include "common/dtype.h"

namespace dal3d {

// [frame_count, channel_count, cell_count], with strides in elements. Either channel_stride or
// cell_stride is 1.
struct CellFeatures {
  const void* data;  // may be null
  Dtype dtype;
  int64_t channel_count;
  int64_t frame_stride, channel_stride, cell_stride;
};

// A region's results depend only on its own cells and their order. Scores are summed in float64 and
// features in float32. An empty region gets zeros.
struct RegionReduction {
  const int32_t* regions;  // [frame_count, cell_count], < 2^31 in total; valid in [0, region_count)
  const float* scores;     // [frame_count, cell_count]; may be null
  const int32_t* labels;   // [frame_count, cell_count]; valid in [0, class_count); may be null
  const float* weights;    // [class_count]: a multiplier for each class's scores; or null
  CellFeatures features;
  int64_t frame_count, cell_count, region_count, class_count;
  Reduction reduction;  // `weights` and class_mean need labels, and zero an invalid label's score
  int32_t* counts;      // [region_count]
  float* values;        // [region_count], if there are scores
  int32_t* histogram;   // [region_count, class_count], if there are labels
  float* feature_sums;  // [region_count, channel_count], if there are features
};

}  // namespace dal3d
