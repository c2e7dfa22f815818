#pragma once

#include "aggregate/contract.h"
#include "common/maths.h"

namespace dal3d {
namespace {

// Op is Aggregate or RegionReduction.
template <class Op>
DAL3D_INLINE bool is_valid_label(const Op& op, int32_t label) {
  return static_cast<uint32_t>(label) < static_cast<uint32_t>(op.class_count);
}

// Returns the multiplier for a valid cell's score. `count` is the number of cells with `label`.
template <class Op>
DAL3D_INLINE float compute_factor(const Op& op, int32_t label, int32_t count) {
  const float weight = op.weights ? op.weights[label] : 1;
  return op.reduction == Reduction::class_mean ? weight / count : weight;
}

// `term_count` is the number of valid cells, or for class_mean the number of classes present.
DAL3D_INLINE float finalize_reduction(Reduction reduction, double sum, float maximum,
                                      double term_count) {
  if (reduction == Reduction::max) return sum == sum ? maximum : kNan;
  return reduction == Reduction::sum || term_count == 0 ? sum : sum / term_count;
}

}  // namespace
}  // namespace dal3d
