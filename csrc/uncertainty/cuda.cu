#include "uncertainty/kernel.cuh"

namespace dal3d {
namespace {

constexpr int kStageBytes = 10 << 10;     // enough in flight to hide the memory latency
constexpr int kMaxStageBytes = 24 << 10;  // two fit the shared memory of any GPU

// Inputs that cannot be split into aligned chunks are read directly from global memory.
Staging plan_staging(const Outputs& in, int tile) {
  const Staging direct{Staging::none, 0, 0, 0, 0, 0, 0, 1};
  const int size = get_element_size(in.dtype), class_count = in.class_count;
  const auto is_aligned = [&](int64_t elements) { return elements * size % kChunkBytes == 0; };
  if (reinterpret_cast<uintptr_t>(in.data) % kChunkBytes ||
      (in.pass_count > 1 && !is_aligned(in.pass_stride)) ||
      (in.frame_count > 1 && !is_aligned(in.frame_stride)) ||
      int64_t{tile} * class_count * size > kMaxStageBytes) {
    return direct;
  }
  // An odd number of chunks between rows avoids bank conflicts.
  const auto make_staging = [&](auto layout, int rows, int elements, int64_t stride) {
    const int chunks = elements * size / kChunkBytes;
    return Staging{layout, rows, chunks, (chunks | 1) * kChunkBytes, stride * size, 1, 1, 1};
  };
  Staging plan = direct;
  if (in.cell_stride == 1 && is_aligned(in.class_stride) && is_aligned(in.cell_count) &&
      is_aligned(tile)) {
    plan = make_staging(Staging::class_rows, class_count, tile, in.class_stride);
    plan.class_stride = plan.pitch / size;
  } else if (in.class_stride == 1 && is_aligned(class_count) && is_aligned(in.cell_stride)) {
    plan = make_staging(Staging::cell_rows, tile, class_count, in.cell_stride);
    plan.cell_stride = plan.pitch / size;
  } else if (in.class_stride == 1 && in.cell_stride == class_count &&
             is_aligned(in.cell_count * class_count) && is_aligned(tile * class_count)) {
    plan = make_staging(Staging::one_row, 1, tile * class_count, 0);
    plan.cell_stride = class_count;
  }
  const int bytes = plan.rows * plan.pitch;
  if (bytes == 0 || bytes > kMaxStageBytes) return direct;
  plan.pass_count = max_value<int64_t>(1, min_value<int64_t>(kStageBytes / bytes, in.pass_count));
  return plan;
}

}  // namespace

template <>
void run_gpu(const Uncertainty& op, const Context& context) {
  const Outputs& in = op.outputs;
  const int group_size = choose_group_size(in.class_count, 32), tile = kThreads / group_size;
  const int64_t slots = ceil_div(in.class_count, group_size);
  const int64_t blocks = in.frame_count * ceil_div(in.cell_count, tile);
  const auto kernel = slots <= 4    ? uncertainty_kernel<4>
                      : slots <= 12 ? uncertainty_kernel<12>
                      : slots <= 20 ? uncertainty_kernel<20>
                      : slots <= 32 ? uncertainty_kernel<32>
                                    : uncertainty_kernel<0>;
  float* spill =
      slots > 32 ? context.allocate_scratch<float>(blocks * kThreads * 2 * slots) : nullptr;
  const Staging plan = plan_staging(in, tile);
  launch(context, kernel, blocks, kThreads, 2 * plan.pass_count * plan.rows * plan.pitch, op, plan,
         group_size, spill);
}

}  // namespace dal3d
