// One task per frame. Each kept box marks the later boxes that it suppresses as empty.
#include <numeric>

#include "box_iou/pairs.h"
#include "common/parallel.h"
#include "nms/contract.h"

namespace dal3d {
namespace {

// Writes the indices of the scores above -inf to `order`, by descending score and then by index,
// and returns their number. A radix sort, since torch's comparison sort takes longer than
// suppression. order, buffer: [score_count]
int64_t sort_scores(const float* scores, int64_t score_count, int64_t* order, int64_t* buffer) {
  int64_t count = 0;
  uint32_t starts[4][256] = {};
  for (int64_t i = 0; i < score_count; ++i) {
    if (!(scores[i] > -kInfinity)) continue;
    const uint32_t key = ~to_sort_key(scores[i]);
    order[count++] = i << 32 | key;
    for (int digit = 0; digit < 4; ++digit) ++starts[digit][key >> 8 * digit & 255];
  }
  for (int digit = 0; digit < 4; ++digit, std::swap(order, buffer)) {
    std::exclusive_scan(starts[digit], starts[digit] + 256, starts[digit], 0u);
    const int index_shift = digit == 3 ? 32 : 0;  // the last pass drops the key
    for (int64_t i = 0; i < count; ++i) {
      buffer[starts[digit][order[i] >> 8 * digit & 255]++] = order[i] >> index_shift;
    }
  }
  return count;
}

// workspace: [2, count]
void suppress_frame(const Nms& op, int64_t frame, const PackedBoxes sorted, int64_t* workspace) {
  const int64_t first = frame * op.count, *order = op.order ? op.order + first : workspace;
  int64_t count = 0, kept_count = 0, *kept = op.kept + first;
  if (op.order) {
    while (count < op.count && op.scores[first + count] > -kInfinity) ++count;
  } else {
    count = sort_scores(op.scores + first, op.count, workspace, workspace + op.count);
  }
  bool* suppressed = reinterpret_cast<bool*>(workspace + op.count);
  const int64_t pack_count = ceil_div(count, kLanes);
  for (int64_t pack = 0; pack < pack_count; ++pack) {
    sorted.fill(pack, count, [&](int64_t i) { return load_box(op.boxes, first + order[i]); });
  }
  const auto remove_box = [&](int64_t i) {
    suppressed[i] = true;
    sorted.packs[i / kLanes].bounding_radius[i % kLanes] = kNan;
  };
  memset(suppressed, 0, count);
  for (int64_t i = 0; i < count; ++i) {
    if (suppressed[i]) continue;
    kept[kept_count++] = order[i];
    remove_box(i);
    const OrientedBox<float> best = sorted.boxes[i];
    for (int64_t pack = i / kLanes; pack < pack_count; pack += kTilePacks) {
      const PackedBoxes tile = sorted.slice_from(pack);
      OverlapCandidates(best, tile.packs, min_value(kTilePacks, pack_count - pack))
          .for_each_iou(best, tile.boxes, [&](int32_t other, float iou) {
            if (iou > op.threshold) remove_box(pack * kLanes + other);
          });
    }
  }
  op.kept_counts[frame] = kept_count;
  for (; kept_count < op.count; ++kept_count) kept[kept_count] = -1;
}

}  // namespace

template <>
void run_cpu<kIsa>(const Nms& op, const Context& context) {
  const int thread_count =
      op.frame_count > 1 ? choose_thread_count(context, op.frame_count * op.count * 64) : 1;
  const int64_t pack_count = ceil_div(op.count, kLanes) + 1, pitch = round_up(2 * op.count + 1, 8);
  const PackedBoxes sorted = PackedBoxes::allocate(context, thread_count * pack_count);
  int64_t* workspace = context.allocate_scratch<int64_t>(thread_count * pitch);
  parallel_for(thread_count, op.frame_count, [&](int64_t frame, int thread) {
    suppress_frame(op, frame, sorted.slice_from(thread * pack_count), workspace + thread * pitch);
  });
}

}  // namespace dal3d
