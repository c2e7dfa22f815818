// Boxes are resolved one chunk at a time, by descending score. A chunk is compared only with itself
// and the boxes kept so far, so there is no all-pairs matrix.
#pragma once

#include "box_iou/pairs.cuh"
#include "nms/contract.h"

namespace dal3d {
namespace {

constexpr int kChunkBoxes = kWarpSize * kWarpSize, kTileWords = kTileRows / kWarpSize;

struct BoxChunk {
  int64_t first, count;
  // [frames, kWarpSize, kChunkBoxes]: bit i of word w is set if box 32 w + i of the chunk scores
  // higher and exceeds the IoU threshold.
  unsigned* suppressors;
  bool* suppressed;  // [frames, op.count]: by an earlier chunk; initially false

  // The first tile rows are this chunk's boxes; the rest are boxes kept from earlier chunks.
  DAL3D_INLINE int64_t count_diagonal_tiles() const { return ceil_div(count, kTileRows); }
  DAL3D_INLINE int64_t count_tile_rows() const {
    return count_diagonal_tiles() + first / kTileRows;
  }
  DAL3D_INLINE int64_t count_tile_columns() const { return ceil_div(count, kTileColumns); }
};

struct SuppressorTile {
  Tile tile;
  unsigned words[kTileWords][kTileColumns];
};
static_assert(kTileWords * kTileColumns == kTileThreads);

// One block per tile.
__global__ void __launch_bounds__(kTileThreads)
    suppressor_kernel(const Nms op, const BoxChunk chunk) {
  const unsigned tile_column_count = chunk.count_tile_columns();
  const unsigned tile_row_count = chunk.count_tile_rows();
  const int64_t frame = blockIdx.x / tile_column_count / tile_row_count;
  const int64_t tile_row = blockIdx.x / tile_column_count % tile_row_count;
  const bool is_in_chunk = tile_row < chunk.count_diagonal_tiles();
  const int top = (is_in_chunk ? tile_row : tile_row - chunk.count_diagonal_tiles()) * kTileRows;
  const int left = blockIdx.x % tile_column_count * kTileColumns;
  const int row_count =
      min_value<int64_t>(kTileRows, (is_in_chunk ? chunk.count : op.kept_counts[frame]) - top);
  const int column_count = min_value<int64_t>(kTileColumns, chunk.count - left);
  const int64_t base = frame * op.count, first = base + chunk.first;
  if (row_count <= 0 || (is_in_chunk && top >= left + column_count) ||
      op.scores[first + left] == -kInfinity) {
    return;
  }

  SuppressorTile& shared = *get_shared_memory<SuppressorTile>();
  const int word = threadIdx.x / kTileColumns, column = threadIdx.x % kTileColumns;
  shared.words[word][column] = 0;
  const int64_t* row_indices = (is_in_chunk ? op.order + first : op.kept + base) + top;
  compute_tile_ious(
      shared.tile, row_count, column_count,
      [&](bool is_row, int i) {
        return load_box(op.boxes, base + (is_row ? row_indices : op.order + first + left)[i]);
      },
      [&](int r, int c) { return !is_in_chunk || top + r < left + c; },
      [&](int r, int c, float iou) {
        if (iou > op.threshold) atomicAdd(&shared.words[r / kWarpSize][c], 1u << r % kWarpSize);
      });
  __syncthreads();
  if (is_in_chunk) {
    chunk.suppressors[(frame * kWarpSize + top / kWarpSize + word) * kChunkBoxes + left + column] =
        shared.words[word][column];
  } else if (shared.words[word][column]) {
    chunk.suppressed[first + left + column] = true;
  }
}

// One block per frame, and one thread per box of the chunk. The warps resolve in order.
__global__ void __launch_bounds__(kChunkBoxes) resolve_kernel(const Nms op, const BoxChunk chunk) {
  unsigned* kept_masks = get_shared_memory<unsigned>();  // [kWarpSize]: each warp's kept boxes
  const int64_t frame = blockIdx.x, box = frame * op.count + chunk.first + threadIdx.x;
  const int warp = threadIdx.x / kWarpSize, lane = threadIdx.x % kWarpSize;
  const int warp_count = blockDim.x / kWarpSize;
  bool alive = threadIdx.x < chunk.count && op.scores[box] > -kInfinity && !chunk.suppressed[box];
  unsigned suppressors[kWarpSize];
  DAL3D_UNROLL
  for (int w = 0; w < kWarpSize; ++w) {
    suppressors[w] = alive && w <= warp
                         ? chunk.suppressors[(frame * kWarpSize + w) * kChunkBoxes + threadIdx.x]
                         : 0;
  }
  int kept_count = op.kept_counts[frame], output_index = 0;
  DAL3D_UNROLL
  for (int w = 0; w < kWarpSize; ++w) {
    if (w >= warp_count) break;
    if (w == warp) {
      // Suppressors are earlier lanes, so each iteration resolves at least one more lane. Two
      // iterations usually suffice.
      unsigned kept = 0, previous;
      do {
        previous = kept;
        kept = __ballot_sync(kFullMask, alive && !(suppressors[w] & previous));
      } while (kept != previous);
      if (lane == 0) kept_masks[w] = kept;
      output_index = kept_count + __popc(kept & ((1u << lane) - 1));
    }
    __syncthreads();
    alive = alive && !(suppressors[w] & kept_masks[w]);
    kept_count += __popc(kept_masks[w]);
  }
  if (alive) op.kept[frame * op.count + output_index] = op.order[box];
  if (threadIdx.x == 0) op.kept_counts[frame] = kept_count;
}

}  // namespace
}  // namespace dal3d
