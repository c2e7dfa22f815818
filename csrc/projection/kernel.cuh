#pragma once

#include "common/scans.cuh"
#include "projection/maths.h"

namespace dal3d {
namespace {

// One thread per point. keys: [scans, pixel_count], initialised to kEmptyKey. The minimum is
// independent of thread order.
template <class Op>
__global__ void scatter_kernel(const Op mapping, Key* keys) {
  const Projection& op = get_projection(mapping);
  const auto [scan_index, scan, index] = get_thread_point(op.scans);
  if (index >= scan.count) return;
  const float4 point = load_point(scan, index);
  const auto [pixel, range] = project_point(mapping, point.x, point.y, point.z);
  op.pixel[scan.first + index] = pixel;
  if (pixel >= 0) {
    atomicMin(keys + scan_index * op.height * op.width + pixel, make_key(range, index));
  }
}

// One thread per pixel.
__global__ void gather_kernel(const Projection op, const Key* keys) {
  const int64_t pixel_count = int64_t{op.height} * op.width;
  const unsigned blocks = ceil_div(pixel_count, kPointBlockSize), scan_index = blockIdx.x / blocks;
  const int64_t pixel = int64_t{blockIdx.x % blocks} * kPointBlockSize + threadIdx.x;
  if (pixel >= pixel_count) return;
  const Key key = keys[scan_index * pixel_count + pixel];
  const auto nearest = static_cast<int32_t>(key);
  const float4 point =
      nearest < 0 ? float4{-1, -1, -1, -1} : load_point(op.scans[scan_index], nearest);
  op.index[scan_index * pixel_count + pixel] = nearest;
  float* image = op.image + scan_index * pixel_count * 5 + pixel;
  image[0] = nearest < 0 ? -1 : from_bits(static_cast<int32_t>(key >> 32));
  image[pixel_count] = point.x;
  image[2 * pixel_count] = point.y;
  image[3 * pixel_count] = point.z;
  image[4 * pixel_count] = point.w;
}

}  // namespace
}  // namespace dal3d
