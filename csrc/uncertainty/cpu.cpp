// A task reduces a tile of cells over all passes, so that the tile's sums stay in cache.
#include <algorithm>

#include "common/columns.h"
#include "common/parallel.h"
#include "uncertainty/column.h"

namespace dal3d {
namespace {

// A tile's sums, per pass. Channels-last tiles fit the L1 cache. Channels-first tiles need only fit
// the L2 cache, because each class's run must be long, up to a page, to stream from memory.
constexpr int64_t kTileElements = 5120, kPlanarTileElements = 22528;
constexpr int64_t kMinTileVectors = 16, kMaxTileVectors = 1024 / kLanes;  // for channels-first
// Vectors loaded at once for channels-first input. Class planes a power of two apart map to the
// same L1 cache set, so a partly consumed line would have to be fetched again.
constexpr int64_t kGroupVectors = 32 / kLanes;

struct Workspace {
  Floats* pass;                    // [kGroupVectors, class_count]
  Floats* sums;                    // [vector_count, class_count]
  KahanSum<Floats>* entropy_sums;  // [vector_count]
};

// Calls visit(vector, state, count) for each row of the streaming state of a tile.
template <class Visit>
void visit_state(const Uncertainty& op, int64_t frame, int64_t begin, int64_t end,
                 Workspace workspace, Visit visit) {
  const int64_t class_count = op.outputs.class_count;
  for (int64_t c = 0; c < class_count + 2; ++c) {
    float* row = op.state + (frame * (class_count + 2) + c) * op.outputs.cell_count;
    for (int64_t cell = begin, v = 0; cell < end; cell += kLanes, ++v) {
      KahanSum<Floats>& entropy_sum = workspace.entropy_sums[v];
      visit(c < class_count    ? workspace.sums[v * class_count + c]
            : c == class_count ? entropy_sum.sum
                               : entropy_sum.compensation,
            row + cell, end - cell);
    }
  }
}

// Adds one pass of `group_count` groups of channels-first cells at `src`. Prefetches the same cells
// at `next`, in memory order and spread over the groups.
template <class T>
DAL3D_INLINE void add_groups(const Uncertainty& op, const T* src, const T* next, int group_count,
                             Workspace workspace) {
  constexpr int kGroupCells = kGroupVectors * kLanes, kLine = 64 / sizeof(T);
  const int class_count = op.outputs.class_count;
  const int64_t class_stride = op.outputs.class_stride;
  int next_cell = 0;
  for (int group = 0; group < group_count; ++group, src += kGroupCells) {
    Floats maxima[kGroupVectors];
    for (Floats& maximum : maxima) maximum = splat<Floats>(-kInfinity);
    for (int c = 0; c < class_count; ++c) {
      DAL3D_UNROLL
      for (int g = 0; g < kGroupVectors; ++g) {
        const Floats x = load_floats(src + c * class_stride + g * kLanes);
        workspace.pass[g * class_count + c] = x;
        maxima[g] = fast_max(maxima[g], x);
      }
    }
    for (int g = 0; g < kGroupVectors; ++g) {
      for (int c = g * class_count / kGroupVectors; c < (g + 1) * class_count / kGroupVectors;
           ++c) {
        for (int i = 0; i < kGroupCells; i += kLine) __builtin_prefetch(next + next_cell + i, 0, 2);
        if ((next_cell += kGroupCells) == group_count * kGroupCells)
          next_cell = 0, next += class_stride;
      }
      const int v = group * kGroupVectors + g;
      LaneColumn column{workspace.pass + g * class_count, workspace.sums + v * class_count,
                        class_count};
      add_pass(op.kind, op.score, column, workspace.entropy_sums[v], maxima + g);
    }
  }
}

void reduce_tile(const Uncertainty op, int64_t frame, int64_t begin, int64_t end,
                 Workspace workspace) {
  const Outputs& in = op.outputs;
  const int class_count = in.class_count;
  const int64_t vector_count = ceil_div(end - begin, kLanes);
  const int group_count = in.cell_stride == 1 ? (end - begin) / (kGroupVectors * kLanes) : 0;
  if (op.previous_pass_count > 0) {
    visit_state(op, frame, begin, end, workspace,
                [](Floats& v, float* state, int64_t count) { v = load<Floats>(state, count); });
  } else {
    for (int64_t i = 0; i < vector_count * class_count; ++i) workspace.sums[i] = Floats{};
    for (int64_t v = 0; v < vector_count; ++v) workspace.entropy_sums[v] = {};
  }
  for (int64_t pass = 0; pass < in.pass_count; ++pass) {
    // During the last pass, prefetches the first pass of the next tile.
    const int64_t prefetch_offset = pass + 1 < in.pass_count
                                        ? in.pass_stride
                                        : (end - begin) * in.cell_stride - pass * in.pass_stride;
    const int64_t offset = pass * in.pass_stride + frame * in.frame_stride;
    if (group_count > 0) {
      dispatch_dtype(in.dtype, in.data, [&](const auto* src) {
        src += offset + begin;
        add_groups(op, src, src + prefetch_offset, group_count, workspace);
      });
    }
    for (int64_t v = group_count * kGroupVectors; v < vector_count; ++v) {
      const int64_t cell = begin + v * kLanes;
      dispatch_dtype(in.dtype, in.data, [&](const auto* src) {
        src += offset + cell * in.cell_stride;
        if (in.cell_stride <= 2 * class_count) {
          for (int64_t i = 0; i < kLanes * in.cell_stride; i += 64 / sizeof *src) {
            __builtin_prefetch(src + prefetch_offset + i, 0, 2);
          }
        }
        load_columns(src, in.cell_count - cell, in.cell_stride, class_count, in.class_stride,
                     [&](int64_t c, Floats x) { workspace.pass[c] = x; });
      });
      LaneColumn column{workspace.pass, workspace.sums + v * class_count, class_count};
      add_pass(op.kind, op.score, column, workspace.entropy_sums[v]);
    }
  }
  if (!op.out.scores) {
    return visit_state(op, frame, begin, end, workspace,
                       [](Floats& v, float* state, int64_t count) { store(state, v, count); });
  }
  for (int64_t cell = begin, v = 0; cell < end; cell += kLanes, ++v) {
    LaneColumn column{workspace.pass, workspace.sums + v * class_count, class_count};
    write_cells(op.out, frame * in.cell_count + cell, end - cell,
                compute_cell_result(op.kind, op.score, op.previous_pass_count + in.pass_count,
                                    column, workspace.entropy_sums[v]));
  }
}

}  // namespace

template <>
void run_cpu<kIsa>(const Uncertainty& op, const Context& context) {
  const Outputs& in = op.outputs;
  const int64_t vector_size = kLanes * (in.class_count + 2);
  const int64_t vector_count =
      in.cell_stride == 1
          ? std::clamp(kPlanarTileElements / vector_size / kGroupVectors * kGroupVectors,
                       kMinTileVectors, kMaxTileVectors)
          : max_value<int64_t>(1, kTileElements / vector_size);
  const int64_t tile = vector_count * kLanes, tile_count = ceil_div(in.cell_count, tile);
  const int thread_count = choose_thread_count(
      context, (in.pass_count + 1) * in.frame_count * in.class_count * in.cell_count);
  const int64_t slots =
      round_up((vector_count + kGroupVectors) * in.class_count + 2 * vector_count, 8);
  Floats* memory = context.allocate_scratch<Floats>(thread_count * slots);
  parallel_for(thread_count, in.frame_count * tile_count, [&](int64_t task, int thread) {
    Floats* thread_memory = memory + thread * slots;
    const Workspace workspace{thread_memory, thread_memory + kGroupVectors * in.class_count,
                              reinterpret_cast<KahanSum<Floats>*>(
                                  thread_memory + (vector_count + kGroupVectors) * in.class_count)};
    const int64_t begin = task % tile_count * tile;
    reduce_tile(op, task / tile_count, begin, min_value(begin + tile, in.cell_count), workspace);
  });
}

}  // namespace dal3d
