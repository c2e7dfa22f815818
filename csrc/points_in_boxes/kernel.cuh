#pragma once

#include "common/rect.cuh"
#include "common/scans.cuh"
#include "points_in_boxes/maths.h"

namespace dal3d {
namespace {

// One thread per box. boxes: [op.box_ranges.total]
__global__ void load_boxes_kernel(const PointsInBoxes op, OrientedBox<float>* boxes) {
  const int64_t k = int64_t{blockIdx.x} * blockDim.x + threadIdx.x;
  if (k < op.box_ranges.total) boxes[k] = load_box(op.boxes, k);
}

// One thread per point.
__global__ void assign_kernel(const PointsInBoxes op, const OrientedBox<float>* boxes) {
  const auto [scan_index, scan, index] = get_thread_point(op.scans);
  const float4 point = index < scan.count ? load_point(scan, index) : float4{kNan, kNan, kNan, 0};
  const int64_t first = op.box_ranges.begin(scan_index);
  int32_t box_index = -1;
  for_each_box_near_warp(
      point.x, point.y, first, op.box_ranges.end(scan_index),
      [&](int64_t k, const Rect<float>& rect) { return may_intersect(boxes[k], rect); },
      [&](int64_t k) {
        if (box_index < 0 && contains(boxes[k], point.x, point.y, point.z)) box_index = k - first;
      });
  if (index < scan.count) op.box_index[scan.first + index] = box_index;
}

}  // namespace
}  // namespace dal3d
