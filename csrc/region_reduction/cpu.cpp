// A task owns a range of regions and visits their cells in order, so that results are independent
// of the thread count.
#include "common/columns.h"
#include "common/lanes.h"
#include "common/parallel.h"
#include "region_reduction/maths.h"

namespace dal3d {
namespace {

constexpr int64_t kListCells = 1024;
constexpr int kTileCells = 16;     // a cache line of each channel
constexpr int kTileChannels = 16;  // few enough streams for the hardware prefetcher

using Quad = Vector<float, 4>;

struct ScoreTotals {
  double sum;
  float maximum;
};

struct RegionRange {
  int32_t begin, end;

  // Returns the lanes, of the first `count` at `regions`, that are in the range.
  DAL3D_INLINE Ints compute_mask(const int32_t* regions, int64_t count) const {
    const Ints region = load<Ints>(regions, count);
    return (region >= begin) & (region < end) &
           (make_lane_indices() < static_cast<int32_t>(max_value<int64_t>(count, 0)));
  }
};

// Calls callback(frame, cell, offset, region) for each cell in `range`. The cells are listed first,
// because a branch on each would be unpredictable.
template <class Callback>
DAL3D_INLINE void for_each_cell(const RegionReduction& op, RegionRange range, Callback callback) {
  int32_t cells[kListCells + kLanes];
  for (int64_t frame = 0; frame < op.frame_count; ++frame) {
    const int32_t* regions = op.regions + frame * op.cell_count;
    for (int64_t begin = 0; begin < op.cell_count; begin += kListCells) {
      const int32_t block_size = min_value(kListCells, op.cell_count - begin);
      int count = 0;
      for (int32_t i = 0; i < block_size; i += kLanes) {
        count += compress_store(cells + count, make_lane_indices() + i,
                                range.compute_mask(regions + begin + i, block_size - i));
      }
      for (int i = 0; i < count; ++i) {
        const int64_t cell = begin + cells[i];
        callback(frame, cell, frame * op.cell_count + cell, int64_t{regions[cell]});
      }
    }
  }
}

void reduce_scores(const RegionReduction op, RegionRange range, ScoreTotals* totals) {
  const auto add_score = [&](int64_t offset, int64_t region) __attribute__((always_inline)) {
    const float score = compute_weighted_score(op, offset, region);
    totals[region].sum += score;
    if (op.reduction != Reduction::max) return;
    totals[region].maximum = fast_max(totals[region].maximum, score);
  };
  const bool needs_histogram = op.reduction == Reduction::class_mean;
  for (int32_t region = range.begin; region < range.end; ++region) totals[region] = {0, -kInfinity};
  for_each_cell(op, range, [&](int64_t, int64_t, int64_t offset, int64_t region) {
    ++op.counts[region];
    if (op.labels && is_valid_label(op, op.labels[offset])) {
      ++op.histogram[region * op.class_count + op.labels[offset]];
    }
    if (op.scores && !needs_histogram) add_score(offset, region);
  });
  if (!op.scores) return;
  if (needs_histogram) {
    for_each_cell(op, range, [&](int64_t, int64_t, int64_t offset, int64_t region) {
      add_score(offset, region);
    });
  }
  for (int32_t region = range.begin; region < range.end; ++region) {
    op.values[region] = finalize_region(op, region, totals[region].sum, totals[region].maximum);
  }
}

// Sums channels [first_channel, channel_count), with one channel per lane if they are adjacent.
template <class T>
void sum_rows(const RegionReduction op, RegionRange range, const T* data, int64_t first_channel) {
  const CellFeatures& in = op.features;
  for_each_cell(op, range, [&](int64_t frame, int64_t cell, int64_t, int64_t region) {
    const T* src = data + frame * in.frame_stride + cell * in.cell_stride;
    float* sums = op.feature_sums + region * in.channel_count;
    int64_t k = first_channel;
    for (; in.channel_stride == 1 && k + kLanes <= in.channel_count; k += kLanes) {
      store(sums + k, load<Floats>(sums + k) + load_floats(src + k));
    }
    for (; k < in.channel_count; ++k) sums[k] += widen(src[k * in.channel_stride]);
  });
}

// Sums 4 * kQuads channels of channels-first input, by transposing tiles.
template <int kQuads, class T>
void sum_planes(const RegionReduction op, RegionRange range, const T* data, int64_t first_channel) {
  constexpr int kVectors = kTileCells / kLanes;
  const CellFeatures& in = op.features;
  for (int64_t frame = 0; frame < op.frame_count; ++frame) {
    const T* src = data + frame * in.frame_stride + first_channel * in.channel_stride;
    const int32_t* regions = op.regions + frame * op.cell_count;
    for (int64_t i = 0; i < op.cell_count; i += kTileCells) {
      const auto count_cells = [&](int v) {
        return max_value<int64_t>(op.cell_count - i - v * kLanes, 0);
      };
      unsigned lanes = 0;
      DAL3D_UNROLL
      for (int v = 0; v < kVectors; ++v) {
        lanes |= to_bitmask(range.compute_mask(regions + i + v * kLanes, count_cells(v)))
                 << v * kLanes;
      }
      if (!lanes) continue;
      alignas(64) float tile[kQuads][4][kTileCells];  // cell c is at [c % 4][c / 4 * 4]
      for (int q = 0; q < kQuads; ++q) {
        Floats blocks[kVectors][4];
        DAL3D_UNROLL
        for (int k = 0; k < 4; ++k) {
          const T* row = src + (4 * q + k) * in.channel_stride + i;
          __builtin_prefetch(row + 4 * kTileCells, 0, 2);
          DAL3D_UNROLL
          for (int v = 0; v < kVectors; ++v) {
            blocks[v][k] = i + kTileCells <= op.cell_count
                               ? load_floats(row + v * kLanes)
                               : load_floats(row + v * kLanes, count_cells(v));
          }
        }
        DAL3D_UNROLL
        for (int v = 0; v < kVectors; ++v) {
          transpose_runs(blocks[v]);
          DAL3D_UNROLL
          for (int k = 0; k < 4; ++k) store(tile[q][k] + v * kLanes, blocks[v][k]);
        }
      }
      for_each_lane(lanes, [&](unsigned c) {
        float* sums = op.feature_sums + regions[i + c] * in.channel_count + first_channel;
        DAL3D_UNROLL
        for (int q = 0; q < kQuads; ++q) {
          store(sums + 4 * q, load<Quad>(sums + 4 * q) + load<Quad>(tile[q][c % 4] + c / 4 * 4));
        }
      });
    }
  }
}

void sum_features(const RegionReduction& op, RegionRange range) {
  const CellFeatures& in = op.features;
  dispatch_dtype(in.dtype, in.data, [&](const auto* data) {
    int64_t k = 0;
    if (in.channel_stride != 1) {
      for (; k + kTileChannels <= in.channel_count; k += kTileChannels) {
        sum_planes<kTileChannels / 4>(op, range, data, k);
      }
      for (; k + 4 <= in.channel_count; k += 4) sum_planes<1>(op, range, data, k);
    }
    if (k < in.channel_count) sum_rows(op, range, data, k);
  });
}

}  // namespace

template <>
void run_cpu<kIsa>(const RegionReduction& op, const Context& context) {
  const int thread_count = choose_thread_count(context, op.frame_count * op.cell_count);
  ScoreTotals* totals = context.allocate_scratch<ScoreTotals>(op.region_count);
  parallel_for(thread_count, thread_count, [&](int64_t task, int) {
    const RegionRange range{static_cast<int32_t>(op.region_count * task / thread_count),
                            static_cast<int32_t>(op.region_count * (task + 1) / thread_count)};
    const auto clear = [&](auto* table, int64_t width) {
      if (!table) return;
      memset(table + range.begin * width, 0, (range.end - range.begin) * width * sizeof *table);
    };
    clear(op.counts, 1);
    clear(op.histogram, op.class_count);
    clear(op.feature_sums, op.features.channel_count);
    reduce_scores(op, range, totals);
    if (op.features.data) sum_features(op, range);
  });
}

}  // namespace dal3d
