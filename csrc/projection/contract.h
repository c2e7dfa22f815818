// Projects scans onto range images. A pixel takes its nearest point, the first on ties.
#pragma once

#include "common/scans.h"

namespace dal3d {

struct Projection {
  Scans scans;  // < 2^31 points each; intensity is 0 without a fourth column
  int32_t height, width;
  float top, rows_per_turn;  // row = floor(top - pitch * rows_per_turn), with pitch in turns
  float* image;              // [scans, 5, height, width]: range, x, y, z, intensity; -1 if empty
  int32_t* index;            // [scans, height, width]: the nearest point; -1 if empty
  int32_t* pixel;            // [points]: row * width + column; -1 if not finite or at the origin
};

// A Projection with non-uniform rows, or with columns that cover a sector. Its `top` and
// `rows_per_turn` give a bin of `bin_rows` instead of a row.
struct TableProjection {
  Projection projection;
  const int32_t* bin_rows;  // [bin_count]: the row of each bin of pitch
  int32_t bin_count;
  float centre_yaw;        // of the sector, in turns from -1/2 to 1/2
  float columns_per_turn;  // 0 for the full circle; a point outside the sector gets pixel -1
};

}  // namespace dal3d
