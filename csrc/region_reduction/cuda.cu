#include <bit>

#include "common/sort.h"
#include "region_reduction/kernel.cuh"

namespace dal3d {

template <>
void run_gpu(const RegionReduction& op, const Context& context) {
  const int64_t count = op.frame_count * op.cell_count, pitch = round_up(count, 64);
  int32_t* keys = context.allocate_scratch<int32_t>(4 * pitch + op.region_count + 1);
  int32_t *cells = keys + pitch, *sorted_keys = cells + pitch, *sorted_cells = sorted_keys + pitch;
  int32_t* starts = sorted_cells + pitch;
  const auto launch_threads = [&](auto kernel, int64_t thread_count, auto... args) {
    launch(context, kernel, ceil_div(thread_count, kRegionBlockSize), kRegionBlockSize, 0, op,
           args...);
  };
  launch_threads(region_key_kernel, count, keys, cells);
  sort_pairs(context, keys, cells, count, std::bit_width<uint64_t>(op.region_count), sorted_keys,
             sorted_cells);
  launch_threads(region_start_kernel, op.region_count + 1, sorted_keys, starts);
  launch_threads(region_kernel, op.region_count * count_warps_per_region(op) * kWarpSize,
                 sorted_cells, starts);
}

}  // namespace dal3d
