// Points are scattered into a per-task z-buffer of keys, from which the image is then gathered.
// With enough scans a task is one scan; otherwise it is part of one.
#include "common/memory.h"
#include "common/parallel.h"
#include "common/points.h"
#include "projection/maths.h"

namespace dal3d {
namespace {

constexpr int64_t kBlockPoints = 256;  // points projected before they are scattered
constexpr int kMaxParts = 4;           // beyond this, merging the buffers costs more than it saves

// keys: [pixel_count, rounded up to kLanes]. keys[-1] must be writable, so that pixel -1 needs no
// branch.
template <class Op>
void scatter_keys(const Op& mapping, const Scan scan, int64_t begin, int64_t end, Key* keys) {
  const Projection& op = get_projection(mapping);
  memset(keys - 1, 0xff, (1 + round_up(int64_t{op.height} * op.width, kLanes)) * sizeof(Key));
  int32_t* pixel = op.pixel + scan.first;
  for (; begin < end; begin += kBlockPoints) {
    const int64_t stop = min_value(begin + kBlockPoints, end);
    alignas(64) float ranges[kBlockPoints];
    for (int64_t i = begin; i < stop; i += kLanes) {
      Floats p[4];
      load_points(scan, i, p);
      const ProjectedPoint<Floats> projected = project_point(mapping, p[0], p[1], p[2]);
      store(pixel + i, projected.pixel, stop - i);
      store(ranges + (i - begin), projected.range);
    }
#pragma GCC unroll 4
    for (int64_t i = begin; i < stop; ++i) {
      keys[pixel[i]] = min_value(keys[pixel[i]], make_key(ranges[i - begin], i));
    }
  }
}

// keys: [part_count, pitch]
void gather_image(const Projection& op, int64_t scan_index, const Key* keys, int part_count,
                  int64_t pitch, int64_t begin, int64_t end) {
  const Scan scan = op.scans[scan_index];
  const int64_t pixel_count = int64_t{op.height} * op.width;
  static constexpr float kEmptyPoint[4] = {-1, -1, -1, -1};
  for (int64_t p = begin; p < end; p += kLanes) {
    const int64_t count = end - p;
    Key best[kLanes];
    for (int l = 0; l < kLanes; ++l) best[l] = keys[p + l];
    for (int part = 1; part < part_count; ++part) {
      for (int l = 0; l < kLanes; ++l) best[l] = min_value(best[l], keys[part * pitch + p + l]);
    }
    const Ints nearest = generate_lanes<Ints>([&](int l) { return static_cast<int32_t>(best[l]); });
    const Ints range =
        generate_lanes<Ints>([&](int l) { return static_cast<int32_t>(best[l] >> 32); });
    alignas(64) float rows[kLanes][4];
    DAL3D_UNROLL
    for (int l = 0; l < kLanes; ++l) {
      const bool empty = best[l] == kEmptyKey;
      const float* src =
          empty ? kEmptyPoint : scan.points + static_cast<uint32_t>(best[l]) * scan.width;
      if (scan.width > 3) {
        memcpy(rows[l], src, 4 * sizeof(float));
      } else {
        memcpy(rows[l], src, 3 * sizeof(float));
        rows[l][3] = empty ? -1 : 0;
      }
    }
    Floats channels[4];
    load_four_columns(rows[0], 4, channels);
    float* image = op.image + scan_index * 5 * pixel_count + p;
    store(op.index + scan_index * pixel_count + p, nearest, count);
    store(image, nearest < 0 ? -1 : from_bits(range), count);
    DAL3D_UNROLL
    for (int c = 0; c < 4; ++c) store(image + (c + 1) * pixel_count, channels[c], count);
  }
}

template <class Op>
void project_scans(const Op& mapping, const Context& context) {
  const Projection& op = get_projection(mapping);
  const int64_t pixel_count = int64_t{op.height} * op.width;
  const int64_t pitch = round_up(pixel_count, kLanes) + kLanes;
  prefer_huge_pages(op.image, op.scans.count * 5 * pixel_count);
  const int thread_count =
      choose_thread_count(context, op.scans.point_count + op.scans.count * pixel_count / 4);
  if (op.scans.count >= thread_count) {
    Key* keys = context.allocate_scratch<Key>(thread_count * pitch) + kLanes;
    return parallel_for(thread_count, op.scans.count, [&](int64_t scan_index, int thread) {
      const Scan scan = op.scans[scan_index];
      scatter_keys(mapping, scan, 0, scan.count, keys + thread * pitch);
      gather_image(op, scan_index, keys + thread * pitch, 1, pitch, 0, pixel_count);
    });
  }
  const int part_count =
      op.scans.max_point_count < pixel_count / 4
          ? 1
          : min_value(thread_count / max_value<int>(op.scans.count, 1), kMaxParts);
  Key* keys = context.allocate_scratch<Key>(op.scans.count * part_count * pitch) + kLanes;
  parallel_for(thread_count, op.scans.count * part_count, [&](int64_t task, int) {
    const Scan scan = op.scans[task / part_count];
    const int64_t part = task % part_count;
    scatter_keys(mapping, scan, scan.count * part / part_count,
                 scan.count * (part + 1) / part_count, keys + task * pitch);
  });
  const int64_t ranges_per_scan = ceil_div(thread_count, max_value<int64_t>(op.scans.count, 1));
  const int64_t range_size = round_up(ceil_div(pixel_count, ranges_per_scan), kLanes);
  parallel_for(thread_count, op.scans.count * ranges_per_scan, [&](int64_t task, int) {
    const int64_t scan_index = task / ranges_per_scan, begin = task % ranges_per_scan * range_size;
    gather_image(op, scan_index, keys + scan_index * part_count * pitch, part_count, pitch, begin,
                 min_value(begin + range_size, pixel_count));
  });
}

}  // namespace

template <>
void run_cpu<kIsa>(const Projection& op, const Context& context) {
  project_scans(op, context);
}

template <>
void run_cpu<kIsa>(const TableProjection& op, const Context& context) {
  project_scans(op, context);
}

}  // namespace dal3d
