#include "centroids/contract.h"
#include "grouping/voxel_points.h"

namespace dal3d {
namespace {

using Sum = Vector<double, 4>;
using Row = Vector<float, 4>;

// Loads min(count, 4) columns and zero-fills the rest.
DAL3D_INLINE Row load_row(const float* src, int64_t count) {
  if (count >= 4) return load<Row>(src);
  return Row{count > 0 ? src[0] : 0, count > 1 ? src[1] : 0, count > 2 ? src[2] : 0, 0};
}

// Averages columns [column, column + 4). sums: [range.count, 4]; counts: [range.count].
void average_columns(const Centroids& op, const VoxelRange range, int64_t column, double* sums,
                     int32_t* counts) {
  memset(sums, 0, range.count * sizeof(Sum));
  memset(counts, 0, range.count * sizeof *counts);
  const int64_t input_width = range.scan.width - column, width = op.width;
  const int64_t output_width = width - column;
  range.for_each_point([&](const float* point, int64_t voxel) {
    const Sum row = __builtin_convertvector(load_row(point + column, input_width), Sum);
    store(sums + 4 * voxel, load<Sum>(sums + 4 * voxel) + row);
    ++counts[voxel];
  });
  float* dst = op.centroids + range.first * width + column;
  for (int64_t voxel = 0; voxel < range.count; ++voxel, dst += width) {
    const Sum mean = load<Sum>(sums + 4 * voxel) / static_cast<double>(counts[voxel]);
    const Row row = __builtin_convertvector(mean, Row);
    if (output_width >= 4) {
      store(dst, row);
    } else {
      for (int c = 0; c < 3; ++c) {
        if (c < output_width) dst[c] = row[c];
      }
    }
  }
}

}  // namespace

template <>
void run_cpu<kIsa>(const Centroids& op, const Context& context) {
  const int thread_count = choose_thread_count(context, op.groups.scans.point_count);
  const int64_t pitch = round_up(
      ceil_div(op.groups.max_voxel_count, count_ranges_per_scan(op.groups, thread_count)), 16);
  double* sums = context.allocate_scratch<double>(thread_count * pitch * 9 / 2);
  auto* counts = reinterpret_cast<int32_t*>(sums + thread_count * pitch * 4);
  for_each_voxel_range(op.groups, thread_count, [&](const VoxelRange& range, int thread) {
    for (int64_t column = 0; column < op.width; column += 4) {
      average_columns(op, range, column, sums + thread * pitch * 4, counts + thread * pitch);
    }
  });
}

}  // namespace dal3d
