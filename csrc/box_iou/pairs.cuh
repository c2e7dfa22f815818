// One block computes the IoUs of a tile of box pairs. Few pairs overlap, so candidate pairs are
// queued first and then distributed over full warps.
#pragma once

#include "box_iou/maths.h"
#include "common/gpu.cuh"

namespace dal3d {
namespace {

constexpr int kTileRows = 64, kTileColumns = 128, kTileThreads = 256;

struct Tile {  // in shared memory
  OrientedBox<float> boxes[kTileRows + kTileColumns];
  uint16_t queue[kTileRows * kTileColumns];
  int queue_size;
};

// get_box(is_row, i) returns the box of row or column i. Calls filter(row, column) for each pair,
// and after a barrier callback(row, column, iou) for those that pass both filter and may_overlap.
template <class GetBox, class Filter, class Callback>
__device__ __forceinline__ void compute_tile_ious(Tile& tile, int row_count, int column_count,
                                                  GetBox get_box, Filter filter,
                                                  Callback callback) {
  const int thread = threadIdx.x, column = thread % kTileColumns;
  const bool is_row = thread < kTileRows;
  const int local_index = is_row ? thread : thread - kTileRows;
  if (local_index < (is_row ? row_count : column_count)) {
    tile.boxes[thread] = get_box(is_row, local_index);
  }
  if (thread == 0) tile.queue_size = 0;
  __syncthreads();
  if (column < column_count) {
    const OrientedBox<float> b = tile.boxes[kTileRows + column];
    unsigned row_mask = 0;  // one bit per row of this thread
    constexpr int kStep = kTileThreads / kTileColumns;
    static_assert(kTileRows / kStep <= 32);
    DAL3D_UNROLL
    for (int i = 0; i < kTileRows / kStep; ++i) {
      const int row = thread / kTileColumns + i * kStep;
      if (row < row_count && filter(row, column) && may_overlap(tile.boxes[row], b)) {
        row_mask |= 1u << i;
      }
    }
    int offset = row_mask ? atomicAdd(&tile.queue_size, __popc(row_mask)) : 0;
    for (; row_mask; row_mask &= row_mask - 1) {
      tile.queue[offset++] = thread + (__ffs(row_mask) - 1) * kTileThreads;
    }
  }
  __syncthreads();
  for (int i = thread; i < tile.queue_size; i += kTileThreads) {
    const int r = tile.queue[i] / kTileColumns, c = tile.queue[i] % kTileColumns;
    callback(r, c, compute_iou(tile.boxes[r], tile.boxes[kTileRows + c]));
  }
}

}  // namespace
}  // namespace dal3d
