// Each scan is projected once, in chunks, keeping the points inside the hull of its boxes. Then one
// task per box rasterises those points into a crop.
#include <algorithm>
#include <vector>

#include "common/lanes.h"
#include "common/memory.h"
#include "common/parallel.h"
#include "common/points.h"
#include "frustum/maths.h"

namespace dal3d {
namespace {

constexpr int64_t kChunkPoints = 2048;
constexpr int kGroupPoints = 32, kChunkGroups = kChunkPoints / kGroupPoints;

// The visible points of a chunk, in order. The last group of u and v is padded with NaN.
struct alignas(64) Chunk {
  float u[kChunkPoints + kGroupPoints], v[kChunkPoints + kGroupPoints],
      depth[kChunkPoints + kGroupPoints], intensity[kChunkPoints + kGroupPoints];
  Rect<Floats> rects[kChunkGroups / kLanes];  // one group per lane
  Rect<float> rect;                           // of all groups
  int group_count;
};

// Returns the index of the first chunk of `scan`. No two scans share a chunk.
int64_t get_first_chunk(const Scan& scan, int64_t scan_index) {
  return scan.first / kChunkPoints + scan_index;
}

Rect<float> compute_box_hull(const Frustum& op, int64_t scan_index) {
  auto hull = Rect<float>::make_empty();
  for (int64_t k = op.box_ranges.begin(scan_index); k < op.box_ranges.end(scan_index); ++k) {
    const Rect<float> box = load_image_box(op, k);
    hull = {min_value(hull.left, box.left), min_value(hull.top, box.top),
            max_value(hull.right, box.right), max_value(hull.bottom, box.bottom)};
  }
  return hull;
}

void project_chunk(const Scan scan, int64_t begin, const float* matrix, const Rect<float> hull,
                   Chunk& chunk) {
  float m[12];  // a local copy cannot alias `chunk`
  memcpy(m, matrix, sizeof m);
  // Most points are behind or outside the hull, which can be tested without a division. Barring
  // overflow, u and w equal those in project_point; the margin covers its rounding error.
  const float left = hull.left - (abs_value(hull.left) * 1e-5f + 1e-30f);
  const float right = hull.right + (abs_value(hull.right) * 1e-5f + 1e-30f);
  const auto is_outside_hull = [&](const Floats(&p)[4]) __attribute__((always_inline)) {
    const Floats u = (p[0] * m[0] + p[1] * m[1]) + (p[2] * m[2] + m[3]);
    const Floats w = (p[0] * m[8] + p[1] * m[9]) + (p[2] * m[10] + m[11]);
    const Floats outside = fast_max(left * w - u, u - right * w);
    return to_bitmask((outside > 0) & (abs_value(u + w) < kInfinity)) == (1u << kLanes) - 1;
  };
  int count = 0;
  const auto append_visible = [&](const Floats(&point)[4]) __attribute__((always_inline)) {
    const auto [u, v, depth] = project_point(m, point[0], point[1], point[2]);
    const Ints visible = contains(hull, u, v);
    if (!to_bitmask(visible)) return;
    compress_store(chunk.u + count, u, visible);
    compress_store(chunk.v + count, v, visible);
    compress_store(chunk.depth + count, depth, visible);
    count += compress_store(chunk.intensity + count, point[3], visible);
  };
  for (int64_t i = begin; i < min_value(begin + kChunkPoints, scan.count); i += kLanes) {
    Floats point[4];  // lanes past the end of the scan have depth 0
    if (scan.width == 4 && i + kLanes <= scan.count) {
      prefetch_points(scan, i);
      // Plain loads permute the points, which this test ignores.
      DAL3D_UNROLL
      for (int k = 0; k < 4; ++k) point[k] = load<Floats>(scan.points + 4 * i + k * kLanes);
      transpose_runs(point);
      if (is_outside_hull(point)) continue;
    }
    load_points(scan, i, point);
    if (scan.width == 4 || !is_outside_hull(point)) append_visible(point);
  }
  for (int i = count; i < count + kGroupPoints; ++i) chunk.u[i] = chunk.v[i] = kNan;
  chunk.group_count = ceil_div(count, kGroupPoints);
  chunk.rect = Rect<float>::make_empty();
  for (int g = 0; g < chunk.group_count; ++g) {
    auto lanes = Rect<Floats>::make_empty();
    for (int i = g * kGroupPoints; i < (g + 1) * kGroupPoints; i += kLanes) {
      lanes.include(load<Floats>(chunk.u + i), load<Floats>(chunk.v + i));
    }
    const Rect<float> rect = merge_lanes(lanes);
    chunk.rect.include(rect.left, rect.top), chunk.rect.include(rect.right, rect.bottom);
    Rect<Floats>& dst = chunk.rects[g / kLanes];
    const int lane = g % kLanes;
    if (lane == 0) dst = Rect<Floats>::make_empty();
    dst.left[lane] = rect.left, dst.top[lane] = rect.top;
    dst.right[lane] = rect.right, dst.bottom[lane] = rect.bottom;
  }
}

void rasterize_chunk(const Chunk& chunk, const Rect<float> box, int32_t size, float* depth,
                     float* intensity) {
  int32_t starts[kChunkGroups + kLanes], points[kChunkPoints + kLanes],
      cell_indices[kChunkPoints + kLanes];
  int group_count = 0, count = 0;
  for (int g = 0; g < chunk.group_count; g += kLanes) {
    group_count += compress_store(starts + group_count, (make_lane_indices() + g) * kGroupPoints,
                                  intersects(box, chunk.rects[g / kLanes]));
  }
  for (int g = 0; g < group_count; ++g) {
    DAL3D_UNROLL
    for (int step = 0; step < kGroupPoints; step += kLanes) {
      const int i = starts[g] + step;
      const auto u = load<Floats>(chunk.u + i), v = load<Floats>(chunk.v + i);
      const Ints visible = contains(box, u, v);
      compress_store(points + count, make_lane_indices() + i, visible);
      count += compress_store(cell_indices + count, compute_crop_cell(box, size, u, v), visible);
    }
  }
  // Depths have the order of their bit patterns; subtracting 1 sorts an empty cell's 0 last.
  const auto to_depth_key = [](float x) { return bit_cast<uint32_t>(x) - 1; };
  for (int i = 0; i < count; ++i) {
    if (to_depth_key(chunk.depth[points[i]]) >= to_depth_key(depth[cell_indices[i]])) continue;
    depth[cell_indices[i]] = chunk.depth[points[i]];
    intensity[cell_indices[i]] = chunk.intensity[points[i]];
  }
}

}  // namespace

template <>
void run_cpu<kIsa>(const Frustum& op, const Context& context) {
  if (op.box_ranges.total == 0) return;
  const int64_t cell_count = int64_t{op.size} * op.size;
  const int64_t tasks_per_scan = ceil_div(op.scans.max_point_count, kChunkPoints);
  Chunk* chunks =
      context.allocate_scratch<Chunk>(op.scans.point_count / kChunkPoints + op.scans.count);
  std::vector<Rect<float>> hulls(op.scans.count);
  for (int64_t scan_index = 0; scan_index < op.scans.count; ++scan_index) {
    hulls[scan_index] = compute_box_hull(op, scan_index);
  }
  parallel_for(choose_thread_count(context, op.scans.point_count), op.scans.count * tasks_per_scan,
               [&](int64_t task, int) {
                 const int64_t scan_index = task / tasks_per_scan, c = task % tasks_per_scan;
                 const Scan scan = op.scans[scan_index];
                 if (c * kChunkPoints >= scan.count) return;
                 project_chunk(scan, c * kChunkPoints, op.matrices + op.matrix_stride * scan_index,
                               hulls[scan_index], chunks[get_first_chunk(scan, scan_index) + c]);
               });

  prefer_huge_pages(op.crops, op.box_ranges.total * 2 * cell_count);
  const int thread_count =
      choose_thread_count(context, op.scans.point_count + op.box_ranges.total * cell_count / 16);
  parallel_for(thread_count, op.box_ranges.total, [&](int64_t k, int) {
    const int64_t* offsets = op.box_ranges.offsets;
    const int64_t scan_index =
        offsets ? std::upper_bound(offsets, offsets + op.scans.count, k) - offsets - 1
                : k / op.box_ranges.rows_per_scan;
    const Scan scan = op.scans[scan_index];
    const Rect<float> box = load_image_box(op, k);
    float* crop = op.crops + k * 2 * cell_count;
    memset(crop, 0, 2 * cell_count * sizeof(float));
    for (int64_t c = 0; c * kChunkPoints < scan.count; ++c) {
      const Chunk& chunk = chunks[get_first_chunk(scan, scan_index) + c];
      if (intersects(box, chunk.rect))
        rasterize_chunk(chunk, box, op.size, crop, crop + cell_count);
    }
  });
}

}  // namespace dal3d
