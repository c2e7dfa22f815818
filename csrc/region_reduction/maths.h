#pragma once

#include "aggregate/maths.h"
#include "region_reduction/contract.h"

namespace dal3d {
namespace {

// Returns the weighted score of cell `offset` of `region`. class_mean reads the final histogram.
DAL3D_INLINE float compute_weighted_score(const RegionReduction& op, int64_t offset,
                                          int64_t region) {
  const bool by_class = op.reduction == Reduction::class_mean;
  if (!op.weights && !by_class) return op.scores[offset];
  const int32_t label = op.labels[offset];
  if (!is_valid_label(op, label)) return 0;
  const int32_t count = by_class ? op.histogram[region * op.class_count + label] : 1;
  return op.scores[offset] * compute_factor(op, label, count);
}

// `region`'s count and histogram must be final.
DAL3D_INLINE float finalize_region(const RegionReduction& op, int64_t region, double sum,
                                   float maximum) {
  int32_t term_count = op.counts[region];
  if (term_count == 0) return 0;
  if (op.reduction == Reduction::class_mean) {
    term_count = 0;
    for (int64_t c = 0; c < op.class_count; ++c) {
      term_count += op.histogram[region * op.class_count + c] > 0;
    }
  }
  return finalize_reduction(op.reduction, sum, maximum, term_count);
}

}  // namespace
}  // namespace dal3d
