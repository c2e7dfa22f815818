// Encodes scans as bird's-eye view (BEV) maps of heights, density and intensity.
#pragma once

#include "common/scans.h"

namespace dal3d {

// A coordinate p in [low, high) is in cell min(floor((p - low) / size), cell_count - 1).
struct BevAxis {
  float low, high, size;
  int32_t cell_count;  // at most 2^23
};

struct Bev {
  Scans scans;      // < 2^31 points each; intensity is 0 without a fourth column
  BevAxis x, y, z;  // z's cells are the slices; x.cell_count * y.cell_count < 2^31
  // [scans, z.cell_count + 2, x.cell_count, y.cell_count]: each slice's maximum z - z.low, the
  // density, and the intensity of the highest point (the first on ties). Empty cells are 0.
  float* maps;
};

}  // namespace dal3d
