// One block reduces a tile of cells over all passes, with the sums in registers. While it processes
// one stage of passes, 16-byte asynchronous copies load the next into shared memory.
#pragma once

#include <cuda_pipeline_primitives.h>

#include "uncertainty/column.cuh"

namespace dal3d {
namespace {

constexpr int kThreads = 128;
constexpr int kChunkBytes = 16;  // per copy

// One pass of a tile, as rows of whole chunks. With channels first a row is a class. With channels
// last it is a cell, or the whole tile if cells are not chunk-aligned.
struct Staging {
  enum { none, class_rows, cell_rows, one_row } layout;
  int rows, chunks;               // of a full tile
  int pitch;                      // bytes between rows in shared memory
  int64_t source_pitch;           // bytes between rows in global memory
  int class_stride, cell_stride;  // elements, in shared memory
  int pass_count;                 // per stage
};

// Starts copying `pass_count` passes of a tile with `cell_count` cells.
__device__ __forceinline__ void stage_passes(const Outputs& in, const Staging& plan,
                                             const char* src, int pass_count, int cell_count,
                                             char* dst) {
  const int size = get_element_size(in.dtype);
  const int rows = plan.layout == Staging::cell_rows ? cell_count : plan.rows;
  const int chunks = plan.layout == Staging::cell_rows
                         ? plan.chunks
                         : cell_count * plan.cell_stride * size / kChunkBytes;
  const float chunk_reciprocal = reciprocal(chunks);
  for (int pass = 0; pass < pass_count; ++pass) {
    for (int i = threadIdx.x; i < rows * chunks; i += kThreads) {
      const int row = to_int((i + 0.5f) * chunk_reciprocal);
      const int offset = (i - row * chunks) * kChunkBytes;
      __pipeline_memcpy_async(dst + row * plan.pitch + offset,
                              src + row * plan.source_pitch + offset, kChunkBytes);
    }
    src += in.pass_stride * size;
    dst += plan.rows * plan.pitch;
  }
  __pipeline_commit();
}

// spill: [blocks, kThreads / kWarpSize, 2, slots, kWarpSize], only for kSlots = 0.
template <int kSlots>
__global__ void __launch_bounds__(kThreads, kSlots <= 4    ? 8
                                            : kSlots <= 20 ? 5
                                                           : 4)
    uncertainty_kernel(const Uncertainty op, const Staging plan, int group_size, float* spill) {
  const Outputs& in = op.outputs;
  const int class_count = in.class_count, tile = kThreads / group_size;
  const int size = get_element_size(in.dtype);
  const unsigned tile_count = ceil_div(in.cell_count, tile);
  const int64_t frame = blockIdx.x / tile_count, begin = int64_t{blockIdx.x % tile_count} * tile;
  const int cell_count = min_value<int64_t>(tile, in.cell_count - begin);
  // Out-of-range threads repeat the last cell, so that all take part in shuffles and barriers.
  const bool is_valid = static_cast<int>(threadIdx.x) / group_size < cell_count;
  const int cell = is_valid ? threadIdx.x / group_size : cell_count - 1;

  ThreadColumn<kSlots> column{group_size, static_cast<int>(threadIdx.x) % group_size, {}, {}};
  if constexpr (kSlots == 0) {
    const int slots = ceil_div(class_count, kWarpSize);
    spill += (int64_t{blockIdx.x} * tile + threadIdx.x / kWarpSize) * 2 * slots * kWarpSize +
             column.lane_in_group;
    column.xs = {spill, slots};
    column.sums = {spill + slots * kWarpSize, slots};
  }
  const auto state = [&](int row) -> float& {
    return op.state[(frame * (class_count + 2) + row) * in.cell_count + begin + cell];
  };
  const bool has_state = is_valid && op.previous_pass_count > 0;
  column.for_each_slot([&](int k) {
    column.sum(k) = has_state && column.get_class(k) < class_count ? state(column.get_class(k)) : 0;
  });
  KahanSum<float> entropy_sum;
  if (has_state) entropy_sum = {state(class_count), state(class_count + 1)};

  const char* source =
      static_cast<const char*>(in.data) + (frame * in.frame_stride + begin * in.cell_stride) * size;
  const int pass_count = in.pass_count, pass_bytes = plan.rows * plan.pitch;
  const auto start_stage = [&](int first, int buffer) {
    stage_passes(in, plan, source + first * in.pass_stride * size,
                 min_value(plan.pass_count, pass_count - first), cell_count,
                 get_shared_memory<char>() + buffer * plan.pass_count * pass_bytes);
  };
  if (plan.layout != Staging::none) start_stage(0, 0);
  for (int first = 0, buffer = 0; first < pass_count; first += plan.pass_count, buffer ^= 1) {
    if (plan.layout != Staging::none) {
      __pipeline_wait_prior(0);
      __syncthreads();  // this stage is loaded, and no thread still reads the other buffer
      start_stage(first + plan.pass_count, buffer ^ 1);
    }
    for (int i = 0; i < min_value(plan.pass_count, pass_count - first); ++i) {
      if (plan.layout != Staging::none) {
        const char* staged =
            get_shared_memory<char>() + (buffer * plan.pass_count + i) * pass_bytes;
        dispatch_dtype(in.dtype, staged, [&](const auto* src) {
          column.read(src + cell * plan.cell_stride, plan.class_stride, class_count,
                      get_padding(op.kind));
        });
      } else {
        dispatch_dtype(in.dtype, source, [&](const auto* src) {
          column.read(src + (first + i) * in.pass_stride + cell * in.cell_stride, in.class_stride,
                      class_count, get_padding(op.kind));
        });
      }
      add_pass(op.kind, op.score, column, entropy_sum);
    }
  }

  if (op.out.scores) {
    const auto result = compute_cell_result(op.kind, op.score, op.previous_pass_count + pass_count,
                                            column, entropy_sum);
    if (is_valid && column.lane_in_group == 0) {
      write_cell(op.out, frame * in.cell_count + begin + cell, result);
    }
  } else if (is_valid) {
    column.for_each_slot([&](int k) {
      if (column.get_class(k) < class_count) state(column.get_class(k)) = column.sum(k);
    });
    if (column.lane_in_group == 0) {
      state(class_count) = entropy_sum.sum, state(class_count + 1) = entropy_sum.compensation;
    }
  }
}

}  // namespace
}  // namespace dal3d
