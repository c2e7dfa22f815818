// A task processes one box per lane.
#include "common/columns.h"
#include "common/parallel.h"
#include "uncertainty/column.h"
#include "variance/maths.h"

namespace dal3d {

template <>
void run_cpu<kIsa>(const Variance& op, const Context& context) {
  const Outputs& in = op.boxes;
  const int thread_count =
      choose_thread_count(context, in.pass_count * in.frame_count * in.class_count * in.cell_count);
  const int64_t vector_count = ceil_div(in.cell_count, kLanes);
  const int64_t slots = round_up(in.class_count * in.pass_count, 8);
  Floats* memory = context.allocate_scratch<Floats>(thread_count * slots);
  parallel_for(thread_count, in.frame_count * vector_count, [&](int64_t task, int thread) {
    const int64_t frame = task / vector_count, box = task % vector_count * kLanes;
    Floats* values = memory + thread * slots;  // [parameters, passes]
    dispatch_dtype(in.dtype, in.data, [&](const auto* src) {
      src += frame * in.frame_stride + box * in.cell_stride;
      for (int64_t t = 0; t < in.pass_count; ++t, src += in.pass_stride) {
        load_columns(src, in.cell_count - box, in.cell_stride, in.class_count, in.class_stride,
                     [&](int64_t d, Floats x) { values[d * in.pass_count + t] = x; });
      }
    });
    Floats total{};
    for (int64_t d = 0; d < in.class_count; ++d) {
      total += compute_variance<Floats>(in.pass_count, op.angle_mask >> d & 1,
                                        [&](int64_t t) { return values[d * in.pass_count + t]; });
    }
    write_cells(op.out, frame * in.cell_count + box, in.cell_count - box, {total, Floats{}});
  });
}

}  // namespace dal3d
