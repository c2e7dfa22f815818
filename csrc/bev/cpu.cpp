// The map does not fit the L2 cache, so it is written once, a stripe of cells at a time: a stripe
// is zeroed and then receives its points while it is still cached. Consecutive points are spatially
// close, so they are sorted by stripe as whole runs.

#include "bev/maths.h"
#include "common/lanes.h"
#include "common/parallel.h"
#include "common/points.h"

namespace dal3d {
namespace {

constexpr int kStripeBits = 12;
constexpr int64_t kStripeCells = 1 << kStripeBits;
constexpr int kBlockPoints = 1024;

// The points within bounds, of kBlockPoints consecutive ones.
struct alignas(64) Block {
  static constexpr int kCapacity = kBlockPoints + kLanes;
  int32_t cells[kCapacity], slices[kCapacity], z_keys[kCapacity];
  float heights[kCapacity], intensities[kCapacity];
  int32_t run_starts[kCapacity];  // [run_count + 1]; a run's points are in one stripe
  int32_t run_count;
};

struct Run {
  int32_t block;
  int16_t begin, end;
};

struct Workspace {
  Block* blocks;
  Run* runs;               // sorted by stripe, and then in scan order
  int32_t* stripe_starts;  // [stripes + 2]: indices into `runs`
};

void locate_block(const Bev op, const Scan scan, int64_t begin, Block& block) {
  int count = 0;
  for (int64_t i = begin; i < min_value(begin + kBlockPoints, scan.count); i += kLanes) {
    Floats p[4];
    load_points(scan, i, p);
    if (!to_bitmask((p[0] >= op.x.low) & (p[0] < op.x.high))) continue;
    const auto [cell, slice, z_key, height] = locate_point(op, p[0], p[1], p[2]);
    const Ints inside = (cell >= 0) & (make_lane_indices() < static_cast<int32_t>(scan.count - i));
    compress_store(block.slices + count, slice, inside);
    compress_store(block.z_keys + count, z_key, inside);
    compress_store(block.heights + count, height, inside);
    compress_store(block.intensities + count, p[3], inside);
    count += compress_store(block.cells + count, cell, inside);
  }
  store(block.cells + count, Ints{} - 1);  // in no stripe, so it ends the last run
  int32_t* run_end = block.run_starts;
  *run_end++ = 0;
  for (int i = 0; i < count; i += kLanes) {
    const Ints difference = load<Ints>(block.cells + i) ^ load<Ints>(block.cells + i + 1);
    run_end += compress_store(run_end, make_lane_indices() + i + 1, difference >> kStripeBits != 0);
  }
  block.run_count = run_end - block.run_starts - 1;
}

// A stable counting sort.
void sort_runs(const Workspace workspace, int64_t block_count, int64_t stripe_count) {
  const auto for_each_run = [&](auto callback) {
    for (int32_t b = 0; b < block_count; ++b) {
      const Block& block = workspace.blocks[b];
      for (int r = 0, run_count = block.run_count; r < run_count; ++r) {
        const int16_t begin = block.run_starts[r], end = block.run_starts[r + 1];
        callback(block.cells[begin] >> kStripeBits, Run{b, begin, end});
      }
    }
  };
  int32_t* starts = workspace.stripe_starts;
  memset(starts, 0, (stripe_count + 2) * sizeof *starts);
  for_each_run([&](int32_t stripe, Run) { ++starts[stripe + 2]; });
  for (int64_t stripe = 0; stripe < stripe_count; ++stripe)
    starts[stripe + 2] += starts[stripe + 1];
  for_each_run([&](int32_t stripe, Run run) { workspace.runs[starts[stripe + 1]++] = run; });
}

void encode_stripe(const Bev& op, const Workspace workspace, int64_t stripe, float* map) {
  const int64_t cell_count = int64_t{op.x.cell_count} * op.y.cell_count;
  const int64_t first_cell = stripe * kStripeCells;
  float* heights = map + first_cell;
  float *density = heights + op.z.cell_count * cell_count, *intensity = density + cell_count;
  for (float* channel = heights; channel <= intensity; channel += cell_count) {
    memset(channel, 0, min_value(kStripeCells, cell_count - first_cell) * sizeof(float));
  }
  const Run* run = workspace.runs + workspace.stripe_starts[stripe];
  const Run* end = workspace.runs + workspace.stripe_starts[stripe + 1];
  if (run == end) return;

  const float* densities = get_density_table().values;
  uint32_t max_z_keys[kStripeCells] = {};
  uint8_t counts[kStripeCells] = {};
  float discarded;
  for (; run < end; ++run) {
    const Run next = run[min_value<int64_t>(4, end - run - 1)];
    const Block &block = workspace.blocks[run->block], &next_block = workspace.blocks[next.block];
    __builtin_prefetch(next_block.cells + next.begin);
    __builtin_prefetch(next_block.slices + next.begin);
    __builtin_prefetch(next_block.z_keys + next.begin);
    __builtin_prefetch(next_block.heights + next.begin);
    __builtin_prefetch(next_block.intensities + next.begin);
    for (int64_t i = run->begin, run_end = run->end; i < run_end; ++i) {
      const int64_t cell = block.cells[i] - first_cell;
      float* height = heights + block.slices[i] * cell_count + cell;
      store(height, max_value(to_bits(*height), to_bits(block.heights[i])));
      const uint32_t z_key = block.z_keys[i], max_z_key = max_z_keys[cell];
      // Selecting by index prevents an unpredictable branch.
      float* const targets[] = {&discarded, intensity + cell};
      *targets[z_key > max_z_key] = block.intensities[i];
      max_z_keys[cell] = max_value(z_key, max_z_key);
      const int count = min_value(counts[cell] + 1, kSaturationCount);
      counts[cell] = count;
      density[cell] = densities[count];
    }
  }
}

}  // namespace

template <>
void run_cpu<kIsa>(const Bev& op, const Context& context) {
  const int64_t cell_count = int64_t{op.x.cell_count} * op.y.cell_count;
  const int64_t stripe_count = ceil_div(cell_count, kStripeCells);
  const int thread_count =
      choose_thread_count(context, op.scans.point_count + op.scans.count * cell_count / 4);
  // Parallelises over scans if there are enough, and otherwise within each.
  const int scan_thread_count = op.scans.count >= 2 * thread_count ? thread_count : 1;
  const int inner_thread_count = thread_count / scan_thread_count;
  const int64_t max_block_count = ceil_div(op.scans.max_point_count, kBlockPoints);
  const int64_t run_pitch = round_up(op.scans.max_point_count + stripe_count / 2 + 2, 8);
  Block* blocks = context.allocate_scratch<Block>(scan_thread_count * max_block_count);
  Run* runs = context.allocate_scratch<Run>(scan_thread_count * run_pitch);
  parallel_for(scan_thread_count, op.scans.count, [&](int64_t scan_index, int thread) {
    const Scan scan = op.scans[scan_index];
    const int64_t block_count = ceil_div(scan.count, kBlockPoints);
    Run* thread_runs = runs + thread * run_pitch;
    const Workspace workspace{blocks + thread * max_block_count, thread_runs,
                              reinterpret_cast<int32_t*>(thread_runs + scan.count)};
    parallel_for(inner_thread_count, block_count, [&](int64_t block, int) {
      locate_block(op, scan, block * kBlockPoints, workspace.blocks[block]);
    });
    sort_runs(workspace, block_count, stripe_count);
    float* map = op.maps + scan_index * (op.z.cell_count + 2) * cell_count;
    parallel_for(inner_thread_count, stripe_count,
                 [&](int64_t stripe, int) { encode_stripe(op, workspace, stripe, map); });
  });
}

}  // namespace dal3d
