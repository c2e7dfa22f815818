// Assigns indices to each scan's voxels in order of first appearance, without a dense grid.
#pragma once

#include "common/scans.h"

namespace dal3d {

// A coordinate p is in cell floor((p - origin) / size), with size >= 1e-30.
struct Axis {
  float origin, size;
  float low, high;  // points outside [low, high) belong to no voxel
};

struct Grid {
  Axis x, y, z;
  bool bounds_in_cells;  // low and high apply to the cell index, not to p
};

struct Grouping {
  Scans scans;  // < 2^31 points each; on a GPU, in total
  Grid grid;
  int32_t max_voxels;  // per scan; points of later voxels get -1
  int32_t* inverse;    // [points]: voxel index within the point's scan, or -1
  int64_t* starts;     // [scans + 1]: the number of voxels in all preceding scans
};

// The results of a Grouping, as input to the operators that fill its voxels.
struct Groups {
  Scans scans;
  const int32_t* inverse;
  const int64_t* starts;
  int64_t voxel_count;      // over all scans
  int64_t max_voxel_count;  // of any one scan
};

}  // namespace dal3d
