// The CPU's Column (see maths.h): one cell per lane, and one slot per class.
#pragma once

#include "common/lanes.h"
#include "uncertainty/maths.h"

namespace dal3d {
namespace {

struct LaneColumn {
  Floats* __restrict xs;    // [class_count]
  Floats* __restrict sums;  // [class_count]
  int class_count;

  DAL3D_INLINE Floats& x(int k) { return xs[k]; }
  DAL3D_INLINE Floats& sum(int k) { return sums[k]; }
  DAL3D_INLINE Floats get_slot(Floats label) { return label; }

  template <class F>
  DAL3D_INLINE void for_each_slot(F f) {
#pragma GCC unroll 4
    for (int k = 0; k < class_count; ++k) f(k);
  }

  template <class F>
  DAL3D_INLINE Floats reduce_max(F f) {
    Floats even = f(0), odd = f(class_count - 1);
    for (int k = 1; k + 1 < class_count; k += 2) {
      even = fast_max(even, f(k));
      odd = fast_max(odd, f(k + 1));
    }
    return fast_max(even, odd);
  }

  template <class F>
  DAL3D_INLINE Floats find_first(F f) {
    Ints slot{};
    for (int k = class_count - 1; k >= 0; --k) slot = f(k) ? k : slot;
    return to_float(slot);
  }

  // Sums in blocks, so that thousands of small terms are not absorbed by a large one.
  template <class F>
  DAL3D_INLINE SumPair<Floats> sum_pair(F f) {
    KahanSum<Floats> first_sum, second_sum;
    for (int begin = 0; begin < class_count; begin += 32) {
      SumPair<Floats> block{};
      const int end = min_value(begin + 32, class_count);
#pragma GCC unroll 4
      for (int k = begin; k < end; ++k) f(k, block.first, block.second);
      if (class_count <= 32) return block;
      first_sum.add(block.first);
      second_sum.add(block.second);
    }
    return {first_sum.sum, second_sum.sum};
  }
};

// Writes the first `count` lanes, starting at cell `offset` of the flattened frames.
DAL3D_INLINE void write_cells(const CellScores& out, int64_t offset, int64_t count,
                              CellResult<Floats> result) {
  Ints labels = to_int(result.label);
  if (out.mask) {
    const Ints kept = load_mask(out.mask + offset, count);
    result.score = kept ? result.score : 0;
    labels = kept ? labels : -1;
  }
  store(out.scores + offset, result.score, count);
  store(out.labels + offset, labels, count);
}

}  // namespace
}  // namespace dal3d
