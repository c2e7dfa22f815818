#include "variance/kernel.cuh"

namespace dal3d {

template <>
void run_gpu(const Variance& op, const Context& context) {
  const int64_t blocks =
      ceil_div(op.boxes.frame_count * op.boxes.cell_count, kThreads / op.boxes.class_count);
  launch(context, variance_kernel, blocks, kThreads, kThreads * sizeof(float), op);
}

}  // namespace dal3d
