// The mean of each voxel's points, summed in float64.
#pragma once

#include "grouping/contract.h"

namespace dal3d {

struct Centroids {
  Groups groups;
  int64_t width;     // columns missing from a scan count as 0
  float* centroids;  // [voxel_count, width]
};

}  // namespace dal3d
