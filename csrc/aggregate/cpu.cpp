#include "aggregate/maths.h"
#include "common/lanes.h"
#include "common/parallel.h"

namespace dal3d {
namespace {

constexpr int kBlockVectors = 16;  // vectors summed in float32 before converting to float64

// partial_counts: [4, class_count]. Adjacent cells often share a class, so a single table would
// stall on store-to-load dependencies.
void count_classes(const Aggregate& op, const int32_t* labels, int32_t* counts,
                   int32_t* partial_counts) {
  const int64_t class_count = op.class_count;
  const int64_t table_count = op.cell_count > 16 * class_count ? 4 : 1;
  memset(partial_counts, 0, table_count * class_count * sizeof *partial_counts);
  for (int64_t i = 0; i < op.cell_count; ++i) {
    const bool valid = is_valid_label(op, labels[i]);
    partial_counts[(i & (table_count - 1)) * class_count + (valid ? labels[i] : 0)] += valid;
  }
  for (int64_t c = 0; c < class_count; ++c) {
    counts[c] = 0;
    for (int64_t table = 0; table < table_count; ++table) {
      counts[c] += partial_counts[table * class_count + c];
    }
  }
}

// factors: [class_count] or null
float reduce_frame(const Aggregate& op, const float* scores, const int32_t* labels,
                   const float* factors, int64_t present_class_count) {
  Vector<double> sums{};
  Floats maxima{};
  Ints valid_counts{};
  for (int64_t begin = 0; begin < op.cell_count; begin += kBlockVectors * kLanes) {
    Floats block{};
    for (int64_t i = begin; i < min_value(begin + kBlockVectors * kLanes, op.cell_count);
         i += kLanes) {
      const Ints label = load<Ints>(labels + i, op.cell_count - i);
      const Ints valid = (label >= 0) & (label < static_cast<int32_t>(op.class_count)) &
                         (make_lane_indices() <
                          static_cast<int32_t>(min_value<int64_t>(op.cell_count - i, kLanes)));
      Floats x = load<Floats>(scores + i, op.cell_count - i);
      if (factors) {
        x *= generate_lanes<Floats>([&](int l) { return factors[label[l] & valid[l]]; });
      }
      x = from_bits(to_bits(x) & valid);
      block += x;
      maxima = fast_max(maxima, x);
      valid_counts -= valid;
    }
    sums += __builtin_convertvector(block, Vector<double>);
  }
  double sum = 0, cell_count = 0;
  float maximum = 0;
  for (int l = 0; l < kLanes; ++l) {
    sum += sums[l], maximum = fast_max(maximum, maxima[l]), cell_count += valid_counts[l];
  }
  return finalize_reduction(
      op.reduction, sum, maximum,
      op.reduction == Reduction::class_mean ? present_class_count : cell_count);
}

}  // namespace

template <>
void run_cpu<kIsa>(const Aggregate& op, const Context& context) {
  const int thread_count = choose_thread_count(context, op.frame_count * op.cell_count);
  const int64_t pitch = round_up(op.class_count, 32);
  int32_t* all_partial_counts =
      op.counts ? context.allocate_scratch<int32_t>(thread_count * 4 * pitch) : nullptr;
  float* all_factors = context.allocate_scratch<float>(thread_count * pitch);
  parallel_for(thread_count, op.frame_count, [&](int64_t frame, int thread) {
    const int32_t* labels = op.labels + frame * op.cell_count;
    int32_t* counts = op.counts ? op.counts + frame * op.class_count : nullptr;
    if (counts) count_classes(op, labels, counts, all_partial_counts + thread * 4 * pitch);
    float* factors = nullptr;
    int64_t present_class_count = 0;
    if (op.weights || op.reduction == Reduction::class_mean) {
      factors = all_factors + thread * pitch;
      for (int32_t c = 0; c < op.class_count; ++c) {
        factors[c] = compute_factor(op, c, counts ? max_value(counts[c], 1) : 1);
        present_class_count += counts && counts[c] > 0;
      }
    }
    op.values[frame] =
        reduce_frame(op, op.scores + frame * op.cell_count, labels, factors, present_class_count);
  });
}

}  // namespace dal3d
