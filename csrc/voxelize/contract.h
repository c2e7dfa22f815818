// Copies each voxel's first max_points points into a padded table.
#pragma once

#include "grouping/contract.h"

namespace dal3d {

struct Voxelize {
  Groups groups;
  Grid grid;      // the grid of the Grouping, with at most 2^23 cells per axis
  int64_t width;  // of every scan
  int32_t max_points;
  float* voxels;    // [voxels, max_points, width], padded with 0
  int32_t* coords;  // [voxels, 3]: z, y, x
  int32_t* counts;  // [voxels]: the number of points kept
};

}  // namespace dal3d
