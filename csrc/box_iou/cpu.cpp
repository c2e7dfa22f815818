// A task is kTaskRows rows against one tile of columns.
#include "box_iou/contract.h"
#include "box_iou/pairs.h"
#include "common/memory.h"
#include "common/parallel.h"

namespace dal3d {
namespace {

constexpr int64_t kTaskRows = 32;

void fill_row(const OrientedBox<float> a, const PackedBoxes b, int64_t column_count, float* iou) {
  const int64_t pack_count = ceil_div(column_count, kLanes);
  const OverlapCandidates candidates(a, b.packs, pack_count);
  if (2 * candidates.count > pack_count * kLanes) {  // gathering would cost more than it saves
    for (int64_t p = 0; p < pack_count; ++p) {
      store(iou + p * kLanes, compute_iou(a, b.packs[p]), column_count - p * kLanes);
    }
    return;
  }
  memset(iou, 0, column_count * sizeof(float));
  candidates.for_each_iou(a, b.boxes, [&](int32_t column, float value) { iou[column] = value; });
}

}  // namespace

template <>
void run_cpu<kIsa>(const BoxIou& op, const Context& context) {
  if (op.frame_count * op.row_count * op.column_count == 0) return;
  const int64_t pack_count = ceil_div(op.column_count, kLanes);
  const PackedBoxes b = PackedBoxes::allocate(context, op.frame_count * pack_count);
  parallel_for(
      choose_thread_count(context, op.frame_count * op.column_count * 16),
      op.frame_count * pack_count, [&](int64_t task, int) {
        const int64_t frame = task / pack_count;
        b.slice_from(frame * pack_count).fill(task % pack_count, op.column_count, [&](int64_t i) {
          return load_box(op.b, frame * op.column_count + i);
        });
      });

  prefer_huge_pages(op.iou, op.frame_count * op.row_count * op.column_count);
  const int64_t row_block_count = ceil_div(op.row_count, kTaskRows);
  const int64_t tile_count = ceil_div(pack_count, kTilePacks);
  const int thread_count =
      choose_thread_count(context, op.frame_count * op.row_count * (op.column_count / 4 + 32));
  parallel_for(thread_count, op.frame_count * row_block_count * tile_count, [&](int64_t task, int) {
    const int64_t frame = task / tile_count / row_block_count;
    const int64_t first = task / tile_count % row_block_count * kTaskRows;
    const int64_t pack = task % tile_count * kTilePacks, column = pack * kLanes;
    const int64_t row = frame * op.row_count + first;
    const int64_t row_count = min_value(kTaskRows, op.row_count - first);
    OrientedBox<float> a[kTaskRows];
    for (int64_t i = 0; i < row_count; ++i) a[i] = load_box(op.a, row + i);
    for (int64_t i = 0; i < row_count; ++i) {
      fill_row(a[i], b.slice_from(frame * pack_count + pack),
               min_value(kTilePacks * kLanes, op.column_count - column),
               op.iou + (row + i) * op.column_count + column);
    }
  });
}

}  // namespace dal3d
