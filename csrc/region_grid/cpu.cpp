#include "common/columns.h"
#include "common/parallel.h"
#include "common/rect.h"
#include "region_grid/maths.h"

namespace dal3d {
namespace {

constexpr int64_t kBlockCells = 8192;  // per task

int64_t count_tasks(const GridPoints& in) {
  return in.frame_count * ceil_div(in.cell_count, kBlockCells);
}

// Calls callback(frame, offset, count, x, y, valid) for each vector of `task`. `offset` indexes the
// flattened frames, and `count` cells remain in the task.
template <class Callback>
DAL3D_INLINE void for_each_vector(const GridPoints in, int64_t task, Callback callback) {
  const int64_t block_count = ceil_div(in.cell_count, kBlockCells), frame = task / block_count;
  const int64_t begin = task % block_count * kBlockCells;
  const int64_t end = min_value(begin + kBlockCells, in.cell_count);
  for (int64_t i = begin; i < end; i += kLanes) {
    Floats x{}, y{};
    load_columns(in.data + frame * in.frame_stride + i * in.cell_stride, in.cell_count - i,
                 in.cell_stride, 2, in.axis_stride,
                 [&](int64_t axis, Floats v) { axis == 0 ? x = v : y = v; });
    const int64_t offset = frame * in.cell_count + i;
    Ints valid = is_finite_point(x, y) & (make_lane_indices() < static_cast<int32_t>(end - i));
    if (in.mask) valid &= load_mask(in.mask + offset, end - i);
    callback(frame, offset, end - i, x, y, valid);
  }
}

}  // namespace

template <>
void run_cpu<kIsa>(const GridBounds& op, const Context& context) {
  const GridPoints& in = op.points;
  const int64_t task_count = count_tasks(in);
  auto* rects = context.allocate_scratch<Rect<float>>(task_count);
  parallel_for(choose_thread_count(context, in.frame_count * in.cell_count / 8), task_count,
               [&](int64_t task, int) {
                 auto rect = Rect<Floats>::make_empty();
                 for_each_vector(in, task, [&](auto, auto, auto, Floats x, Floats y, Ints valid) {
                   rect.include(valid ? x : kNan, valid ? y : kNan);
                 });
                 rects[task] = merge_lanes(rect);
               });
  for (int i = 0; i < 4; ++i) op.bounds[i] = INT32_MAX;
  for (const Rect<float>* rect = rects; rect < rects + task_count; ++rect) {
    if (rect->left > rect->right) continue;
    const float edges[] = {rect->left, rect->top, rect->right, rect->bottom};
    for (int i = 0; i < 4; ++i) {
      op.bounds[i] = min_value(op.bounds[i], (i < 2 ? 1 : -1) * compute_column(edges[i], in.size));
    }
  }
}

template <>
void run_cpu<kIsa>(const GridSlots& op, const Context& context) {
  const GridPoints& in = op.points;
  const auto index_task = [op](int64_t task, int) {
    const GridSlots local = op;  // byte stores would force `op` to be reloaded
    for_each_vector(local.points, task,
                    [&](int32_t frame, int64_t offset, int64_t count, Floats x, Floats y,
                        Ints valid) __attribute__((always_inline)) {
                      const Ints frames =
                          local.frames ? load<Ints>(local.frames + offset, count) : Ints{} + frame;
                      const Ints slots = compute_slot(local, x, y, frames, valid);
                      store(local.slots + offset, slots, count);
                      DAL3D_UNROLL
                      for (int l = 0; l < kLanes; ++l) {
                        // Reading first keeps the cache lines shared between threads.
                        uint8_t* flag = local.occupied + slots[l];
                        if (!__atomic_load_n(flag, __ATOMIC_RELAXED)) {
                          __atomic_store_n(flag, 1, __ATOMIC_RELAXED);
                        }
                      }
                    });
  };
  parallel_for(choose_thread_count(context, in.frame_count * in.cell_count / 4), count_tasks(in),
               index_task);
}

}  // namespace dal3d
