#pragma once

#include "common/gpu.cuh"
#include "region_grid/maths.h"

namespace dal3d {
namespace {

constexpr int kGridBlockSize = 256;

struct GridPoint {
  float x, y;
  int32_t frame;
  bool valid;
};

// `offset` indexes the flattened frames, which have fewer than 2^31 cells.
__device__ __forceinline__ GridPoint load_grid_point(const GridPoints& in, uint32_t offset) {
  const uint32_t cell_count = in.cell_count, frame = offset / cell_count;
  const float* src = in.data + frame * in.frame_stride + offset % cell_count * in.cell_stride;
  const float x = src[0], y = src[in.axis_stride];
  return {x, y, static_cast<int32_t>(frame),
          is_finite_point(x, y) && (!in.mask || in.mask[offset])};
}

// A grid-stride loop over the points. Shared memory: kWarpSize ints.
__global__ void grid_bounds_kernel(const GridBounds op) {
  const GridPoints& in = op.points;
  int32_t bounds[4] = {INT32_MAX, INT32_MAX, INT32_MAX, INT32_MAX};
  for (int64_t i = blockIdx.x * kGridBlockSize + threadIdx.x; i < in.frame_count * in.cell_count;
       i += gridDim.x * kGridBlockSize) {
    const GridPoint point = load_grid_point(in, i);
    if (!point.valid) continue;
    const int32_t x = compute_column(point.x, in.size), y = compute_column(point.y, in.size);
    bounds[0] = min_value(bounds[0], x), bounds[2] = min_value(bounds[2], -x);
    bounds[1] = min_value(bounds[1], y), bounds[3] = min_value(bounds[3], -y);
  }
  DAL3D_UNROLL
  for (int i = 0; i < 4; ++i) {
    const int32_t minimum = block_reduce(bounds[i], get_shared_memory<int32_t>(),
                                         [](int32_t a, int32_t b) { return min_value(a, b); });
    if (threadIdx.x == 0) atomicMin(op.bounds + i, minimum);
  }
}

// One thread per point.
__global__ void grid_slots_kernel(const GridSlots op) {
  const int64_t i = int64_t{blockIdx.x} * kGridBlockSize + threadIdx.x;
  if (i >= op.points.frame_count * op.points.cell_count) return;
  const GridPoint point = load_grid_point(op.points, i);
  const int32_t slot =
      compute_slot(op, point.x, point.y, op.frames ? op.frames[i] : point.frame, point.valid);
  op.slots[i] = slot;
  op.occupied[slot] = 1;
}

}  // namespace
}  // namespace dal3d
