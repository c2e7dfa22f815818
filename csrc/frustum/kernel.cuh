// The crops double as depth buffers, so that all of their memory is written only once, to clear it.
// Until the last stage a cell stores the bitwise complements of its minimum depth and of the first
// point index at that depth: atomicMax is then order-independent, and 0 means empty.
#pragma once

#include "common/rect.cuh"
#include "common/scans.cuh"
#include "frustum/maths.h"

namespace dal3d {
namespace {

enum class CropStage { min_depth, min_index, write };

// One thread per point.
__global__ void crop_kernel(const Frustum op, const CropStage stage) {
  const ThreadPoint thread = get_thread_point(op.scans);
  const float4 point =
      thread.index < thread.scan.count ? load_point(thread.scan, thread.index) : float4{};
  const CameraPoint<float> projected =
      project_point(op.matrices + op.matrix_stride * thread.scan_index, point.x, point.y, point.z);
  const unsigned depth = to_bits(projected.depth), index = thread.index;
  const int64_t cell_count = int64_t{op.size} * op.size;
  for_each_box_near_warp(
      projected.u, projected.v, op.box_ranges.begin(thread.scan_index),
      op.box_ranges.end(thread.scan_index),
      [&](int64_t k, const Rect<float>& warp) { return intersects(load_image_box(op, k), warp); },
      [&](int64_t k) {
        const Rect<float> box = load_image_box(op, k);
        if (!contains(box, projected.u, projected.v)) return;
        unsigned* cell = reinterpret_cast<unsigned*>(op.crops) + k * 2 * cell_count +
                         compute_crop_cell(box, op.size, projected.u, projected.v);
        if (stage == CropStage::min_depth) {
          atomicMax(cell, ~depth);
        } else if (stage == CropStage::min_index) {
          if (*cell == ~depth) atomicMax(cell + cell_count, ~index);
        } else if (cell[cell_count] == ~index && atomicCAS(cell, ~depth, depth) == ~depth) {
          // A written intensity can equal another point's complemented index, but by then the
          // depth's sign bit is clear, so it matches no complement.
          cell[cell_count] = to_bits(point.w);
        }
      });
}

}  // namespace
}  // namespace dal3d
