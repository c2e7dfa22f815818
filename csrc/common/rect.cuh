// Culls boxes against the bounding rectangle of a warp's points.
#pragma once

#include "common/gpu.cuh"
#include "common/rect.h"

namespace dal3d {
namespace {

// Each lane passes a point (x, y), or NaNs. Calls callback(k) on all lanes, in order, for each k in
// [begin, end) for which intersects(k, the warp's rectangle). The whole warp must call it.
template <class Predicate, class Callback>
__device__ __forceinline__ void for_each_box_near_warp(float x, float y, int64_t begin, int64_t end,
                                                       Predicate intersects, Callback callback) {
  if (!__ballot_sync(kFullMask, x == x)) return;
  auto lane_rect = Rect<float>::make_empty();
  lane_rect.include(x, y);
  const auto take_min = [](float a, float b) { return fast_min(a, b); };
  const auto take_max = [](float a, float b) { return fast_max(a, b); };
  const Rect<float> rect{group_reduce(lane_rect.left, kWarpSize, take_min),
                         group_reduce(lane_rect.top, kWarpSize, take_min),
                         group_reduce(lane_rect.right, kWarpSize, take_max),
                         group_reduce(lane_rect.bottom, kWarpSize, take_max)};
  for (; begin < end; begin += kWarpSize) {
    const int64_t k = begin + threadIdx.x % kWarpSize;
    unsigned box_mask = __ballot_sync(kFullMask, k < end && intersects(k, rect));
    for (; box_mask; box_mask &= box_mask - 1) callback(begin + __ffs(box_mask) - 1);
  }
}

}  // namespace
}  // namespace dal3d
