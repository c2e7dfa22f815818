#include "aggregate/kernel.cuh"

namespace dal3d {

template <>
void run_gpu(const Aggregate& op, const Context& context) {
  const int threads = min_value<int64_t>(1024, round_up(op.cell_count / 8 + 1, kWarpSize));
  const bool shared_counts = op.counts && op.class_count <= 4096;
  launch(context, aggregate_kernel, op.frame_count, threads,
         kWarpSize * sizeof(double) + (shared_counts ? op.class_count * sizeof(int32_t) : 0), op,
         shared_counts);
}

}  // namespace dal3d
