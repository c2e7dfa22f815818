// Maps points to the ground-plane columns floor((x, y) / size), in two steps: GridBounds finds the
// rectangle that contains them, and GridSlots indexes a dense grid over that rectangle.
#pragma once

#include "common/op.h"

namespace dal3d {

constexpr int32_t kMaxColumn = 1 << 21;  // column coordinates are clamped to +/- this value

// A point is valid if it is not masked out and its x and y are finite.
struct GridPoints {
  const float* data;  // [frame_count, cell_count, 2], with strides in elements
  int64_t frame_count, cell_count;
  int64_t frame_stride, cell_stride, axis_stride;
  const bool* mask;  // [frame_count, cell_count]; null keeps all
  float size;
};

struct GridBounds {
  GridPoints points;
  int32_t* bounds;  // [4]: minima of x, y, -x and -y over the valid points' columns, if any, or
                    // values above kMaxColumn
};

// A valid point's slot is 1 + (frame * width + x - left) * height + y - top; any other's is 0.
struct GridSlots {
  GridPoints points;
  const int32_t* frames;  // [frame_count, cell_count]: each point's frame; null for the first axis
  int32_t left, top, width, height;
  int32_t* slots;     // [frame_count, cell_count]
  uint8_t* occupied;  // [fewer than 2^31 slots], zeroed by the caller: set to 1 for each point
};

}  // namespace dal3d
