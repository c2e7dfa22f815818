#include "common/columns.h"
#include "grouping/maths.h"
#include "grouping/voxel_points.h"
#include "voxelize/contract.h"

namespace dal3d {
namespace {

// kWidth is op.width, or 0 for a width known only at run time.
template <int kWidth>
void copy_points(const Voxelize& op, const VoxelRange range) {
  const int32_t max_points = op.max_points;
  const int64_t width = kWidth ? kWidth : op.width, pitch = max_points * width;
  float* voxels = op.voxels + range.first * pitch;
  int32_t* counts = op.counts + range.first;
  memset(voxels, 0, range.count * pitch * sizeof *voxels);
  memset(counts, 0, range.count * sizeof *counts);
  range.for_each_point([&](const float* point, int64_t voxel) {
    const int32_t count = counts[voxel];
    if (count == max_points) return;
    counts[voxel] = count + 1;
    memcpy(voxels + voxel * pitch + count * width, point, width * sizeof *point);
  });
}

// Computes each voxel's coordinates from its first point.
void write_coords(const Voxelize& op, const VoxelRange range) {
  const Grid grid = op.grid;
  const int64_t pitch = op.max_points * op.width, end = range.first + range.count;
  for (int64_t row = range.first; row < end; row += kLanes) {
    Floats p[3];
    load_columns(op.voxels + row * pitch, end - row, pitch, 3, 1,
                 [&](int64_t c, Floats v) { p[c] = v; });
    const Voxel<Floats> voxel = compute_voxel(grid, p[0], p[1], p[2]);
    Floats zyx[4] = {from_bits(voxel.z), from_bits(voxel.y), from_bits(voxel.x), {}};
    transpose_runs(zyx);
    const auto store_row = [&](int l, size_t count) {
      memcpy(op.coords + 3 * (row + l), reinterpret_cast<const float*>(&zyx[l % 4]) + l / 4 * 4,
             count * sizeof(int32_t));
    };
    if (end - row > kLanes) {
      DAL3D_UNROLL
      for (int l = 0; l < kLanes; ++l) store_row(l, 4);  // the next row overwrites the fourth
    } else {
      for (int l = 0; l < end - row; ++l) store_row(l, 3);
    }
  }
}

}  // namespace

template <>
void run_cpu<kIsa>(const Voxelize& op, const Context& context) {
  const int64_t work = op.groups.scans.point_count + op.groups.voxel_count * op.max_points / 8;
  const auto copy_range = op.width == 3   ? copy_points<3>
                          : op.width == 4 ? copy_points<4>
                          : op.width == 5 ? copy_points<5>
                                          : copy_points<0>;
  for_each_voxel_range(op.groups, choose_thread_count(context, work),
                       [&](const VoxelRange& range, int) {
                         copy_range(op, range);
                         write_coords(op, range);
                       });
}

}  // namespace dal3d
