#pragma once

#include "box_iou/contract.h"
#include "box_iou/pairs.cuh"

namespace dal3d {
namespace {

// One block per tile. It zeroes the tile with coalesced stores, then writes the non-zero IoUs.
__global__ void __launch_bounds__(kTileThreads) iou_kernel(const BoxIou op) {
  const unsigned tiles_per_row = ceil_div(op.column_count, kTileColumns);
  const unsigned tiles_per_column = ceil_div(op.row_count, kTileRows);
  const int64_t frame = blockIdx.x / tiles_per_row / tiles_per_column;
  const int64_t top = int64_t{blockIdx.x / tiles_per_row % tiles_per_column} * kTileRows;
  const int64_t left = int64_t{blockIdx.x % tiles_per_row} * kTileColumns;
  float* iou = op.iou + (frame * op.row_count + top) * op.column_count + left;
  compute_tile_ious(
      *get_shared_memory<Tile>(), min_value<int64_t>(kTileRows, op.row_count - top),
      min_value<int64_t>(kTileColumns, op.column_count - left),
      [&](bool is_row, int i) {
        const Boxes boxes = is_row ? Boxes{op.a} : Boxes{op.b};
        return load_box(boxes,
                        (is_row ? frame * op.row_count + top : frame * op.column_count + left) + i);
      },
      [&](int row, int column) {
        iou[row * op.column_count + column] = 0;
        return true;
      },
      [&](int row, int column, float value) {
        if (value > 0) iou[row * op.column_count + column] = value;
      });
}

}  // namespace
}  // namespace dal3d
