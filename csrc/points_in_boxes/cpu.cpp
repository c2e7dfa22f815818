// A run of points is tested only against the boxes that may intersect its bounding rectangle.
#include "common/box_pack.h"
#include "common/parallel.h"
#include "common/points.h"
#include "points_in_boxes/maths.h"

namespace dal3d {
namespace {

constexpr int64_t kRunPoints = 256, kTaskPoints = 16 * kRunPoints;

// The scan's boxes are [first, last) of `packed`.
void assign_run(const Scan& scan, int64_t begin, const PackedBoxes packed, int64_t first,
                int64_t last, int32_t* box_index) {
  const int64_t count = min_value(kRunPoints, scan.count - begin);
  const int64_t vector_count = ceil_div(count, kLanes);
  Floats xyz[kRunPoints / kLanes][4];
  Ints box_indices[kRunPoints / kLanes];
  auto lanes = Rect<Floats>::make_empty();
  for (int64_t v = 0; v < vector_count; ++v) {
    load_points(scan, begin + v * kLanes, xyz[v]);
    lanes.include(xyz[v][0], xyz[v][1]);
    box_indices[v] = Ints{} - 1;
  }
  const Rect<float> rect = merge_lanes(lanes);
  for (int64_t pack = first / kLanes; pack * kLanes < last; ++pack) {
    for (unsigned candidates = to_bitmask(may_intersect(packed.packs[pack], rect)); candidates;
         candidates &= candidates - 1) {
      const int64_t k = pack * kLanes + __builtin_ctz(candidates);
      if (k < first || k >= last) continue;
      const OrientedBox<float> box = packed.boxes[k];
      const Ints local_index = Ints{} + static_cast<int32_t>(k - first);
      for (int64_t v = 0; v < vector_count; ++v) {
        const Ints is_first_hit =
            contains(box, xyz[v][0], xyz[v][1], xyz[v][2]) & (box_indices[v] < 0);
        box_indices[v] = is_first_hit ? local_index : box_indices[v];
      }
    }
  }
  for (int64_t v = 0; v < vector_count; ++v) {
    store(box_index + begin + v * kLanes, box_indices[v], count - v * kLanes);
  }
}

}  // namespace

template <>
void run_cpu<kIsa>(const PointsInBoxes& op, const Context& context) {
  const int64_t pack_count = ceil_div(op.box_ranges.total, kLanes);
  const PackedBoxes packed = PackedBoxes::allocate(context, pack_count);
  parallel_for(
      choose_thread_count(context, op.box_ranges.total * 16), pack_count, [&](int64_t pack, int) {
        packed.fill(pack, op.box_ranges.total, [&](int64_t i) { return load_box(op.boxes, i); });
      });
  const int64_t tasks_per_scan = ceil_div(op.scans.max_point_count, kTaskPoints);
  parallel_for(choose_thread_count(context, op.scans.point_count), op.scans.count * tasks_per_scan,
               [&](int64_t task, int) {
                 const int64_t scan_index = task / tasks_per_scan;
                 const int64_t begin = task % tasks_per_scan * kTaskPoints;
                 const Scan scan = op.scans[scan_index];
                 for (int64_t i = begin; i < min_value(begin + kTaskPoints, scan.count);
                      i += kRunPoints) {
                   assign_run(scan, i, packed, op.box_ranges.begin(scan_index),
                              op.box_ranges.end(scan_index), op.box_index + scan.first);
                 }
               });
}

}  // namespace dal3d
