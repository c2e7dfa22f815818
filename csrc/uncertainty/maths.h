// The scores of one cell, for the CPU and the GPU. Entropies are in bits until the final step.
//
// A Column stores the cell's classes, or on the GPU one thread's subset of them:
//   x(k)              slot k of the current pass, which add_pass may overwrite
//   sum(k)            slot k summed over passes: probabilities or votes
//   get_slot(c)       the slot of class c, as a float; not an integer if another thread has c
//   for_each_slot(f)  calls f(k) for each slot
//   reduce_max(f)     the maximum f(k) over the cell
//   find_first(f)     the cell's lowest class for which f(k) is true
//   sum_pair(f)       two sums over the cell, to which f(k, first, second) adds
// Unused slots contain get_padding(kind), which changes no score.
#pragma once

#include "common/maths.h"
#include "uncertainty/contract.h"

namespace dal3d {
namespace {

// Clamping exponents removes the special case for -inf, and prevents subnormal products.
constexpr float kMinExponent = -100;
constexpr float kMinProbability = 0x1p-100f;

DAL3D_INLINE float get_padding(Kind kind) { return kind == Kind::probs ? 0 : -kInfinity; }

template <class V>
struct SumPair {
  V first, second;
};

// A compensated sum. As the sum of the passes' entropies, it becomes NaN if any pass is invalid.
template <class V>
struct KahanSum {
  V sum{}, compensation{};

  DAL3D_INLINE void add(V x) {
    const V corrected = x - compensation, next = sum + corrected;
    compensation = (next - sum) - corrected;
    sum = next;
  }
};

template <class V>
DAL3D_INLINE V add_p_log_p(V p, V total) {
  return mul_add(p, fast_log2(clamp_min(p, kMinProbability)), total);
}

// Returns the lowest class whose x equals `maximum`.
template <class Column, class V>
DAL3D_INLINE V find_class_equal_to(Column& column, V maximum) {
  return column.find_first([&](int k) { return column.x(k) == maximum; });
}

// The next four functions accumulate one pass and return its entropy, or NaN if it is invalid.

template <class V, class Column>
DAL3D_INLINE V add_logits(Column& column, V maximum) {
  const SumPair<V> totals = column.sum_pair([&](int k, V& mass, V& weighted) {
    const V exponent = clamp_min((column.x(k) - maximum) * kLog2E, kMinExponent);
    const V weight = fast_exp2(exponent);
    column.x(k) = weight;
    mass += weight;
    weighted = mul_add(weight, exponent, weighted);
  });
  const V scale = reciprocal(totals.first);
  column.for_each_slot([&](int k) { column.sum(k) = mul_add(column.x(k), scale, column.sum(k)); });
  return fast_log2(totals.first) - totals.second * scale;
}

template <class V, class Column>
DAL3D_INLINE V add_probs(Column& column) {
  const SumPair<V> totals = column.sum_pair([&](int k, V& p_log_p, V&) {
    column.sum(k) += column.x(k);
    p_log_p = add_p_log_p(column.x(k), p_log_p);
  });
  return -totals.first;
}

// Returns 0 in place of the entropy, which the variation ratio does not use.
template <class V, class Column>
DAL3D_INLINE V add_vote(Column& column, V maximum) {
  const V argmax_slot = column.get_slot(find_class_equal_to(column, maximum));
  const SumPair<V> totals = column.sum_pair([&](int k, V& zero_or_nan, V&) {
    column.sum(k) += argmax_slot == to_float(k) ? splat<V>(1) : V{};
    zero_or_nan = mul_add(clamp_min(column.x(k) - maximum, -1), V{}, zero_or_nan);
  });
  return totals.first;
}

// A sigmoid's scores are symmetric in p and 1 - p, and floats are most precise near 0. So sum(k)
// accumulates whichever was smaller in the first pass, and is negative if that is 1 - p.
template <bool kVotes, class V, class Column>
DAL3D_INLINE V add_sigmoids(Column& column) {
  const SumPair<V> totals = column.sum_pair([&](int k, V& entropy, V&) {
    const V x = column.x(k);
    const V sign = column.sum(k) != 0 ? column.sum(k) : x > 0 ? splat<V>(-1) : splat<V>(1);
    const V exponent = clamp_min(abs_value(x) * -kLog2E, kMinExponent);
    V major = splat<V>(1), minor = splat<V>(kMinProbability);
    if constexpr (kVotes) {
      entropy = mul_add(exponent, V{}, entropy);
    } else {
      const V odds = fast_exp2(exponent);
      major = reciprocal(1 + odds);
      minor = odds * major;
      entropy += fast_log2p1(odds) - exponent * minor;
    }
    column.sum(k) += xor_sign((x > 0) == (sign > 0) ? major : minor, sign);
  });
  return totals.first;
}

// `known_maximum` points to the maximum of x(k), if the caller has computed it.
template <class V, class Column>
DAL3D_INLINE void add_pass(Kind kind, Score score, Column& column, KahanSum<V>& entropy_sum,
                           const V* known_maximum = nullptr) {
  const bool votes = score == Score::variation_ratio;
  if (kind == Kind::sigmoid) {
    return entropy_sum.add(votes ? add_sigmoids<true, V>(column) : add_sigmoids<false, V>(column));
  }
  const V maximum =
      known_maximum ? *known_maximum : column.reduce_max([&](int k) { return column.x(k); });
  V entropy = votes                  ? add_vote(column, maximum)
              : kind == Kind::logits ? add_logits(column, maximum)
                                     : add_probs<V>(column);
  if (kind == Kind::probs) {  // 0.02 allows for rounding to bfloat16
    const V negated_minimum = column.reduce_max([&](int k) { return -column.x(k); });
    const V mass = column.sum_pair([&](int k, V& sum, V&) { sum += column.x(k); }).first;
    entropy = fast_max(negated_minimum, abs_value(mass - 1) - 0.02f) > 0 ? splat<V>(kNan) : entropy;
  }
  entropy_sum.add(entropy);
}

template <class V>
struct CellResult {
  V score, label;
};

DAL3D_INLINE void write_cell(const CellScores& out, int64_t offset, CellResult<float> result) {
  const bool kept = !out.mask || out.mask[offset];
  out.scores[offset] = kept ? result.score : 0;
  out.labels[offset] = kept ? to_int(result.label) : -1;
}

// Writes the means over passes to x(k), then computes the score. Leaves sum(k) unchanged.
template <class V, class Column>
DAL3D_INLINE CellResult<V> compute_cell_result(Kind kind, Score score, int64_t pass_count,
                                               Column& column, const KahanSum<V>& entropy_sum) {
  const float count = pass_count, inverse_count = 1 / count;
  const auto mean = [&](int k) { return column.x(k); };
  column.for_each_slot([&](int k) { column.x(k) = column.sum(k) * inverse_count; });
  V entropy, ambiguity, label;  // ambiguity is the margin or the variation ratio
  if (kind == Kind::sigmoid) {
    const SumPair<V> totals = column.sum_pair([&](int k, V& p_log_p, V& minority) {
      const V p = abs_value(column.x(k));
      p_log_p += add_p_log_p(p, (1 - p) * fast_log2p1(-p));
      minority += fast_min(p, 1 - p);
      column.x(k) = column.x(k) < 0 ? 1 - p : p;
    });
    entropy = -totals.first;
    ambiguity = score == Score::margin ? 2 * totals.second : totals.second;
    label = find_class_equal_to(column, column.reduce_max(mean));
  } else {
    const V maximum = column.reduce_max([&](int k) { return column.sum(k); });
    label = find_class_equal_to(column, maximum * inverse_count);
    entropy = -column.sum_pair([&](int k, V& sum, V&) { sum = add_p_log_p(mean(k), sum); }).first;
    ambiguity = (count - maximum) * inverse_count;
    if (score == Score::margin) {
      const V argmax_slot = column.get_slot(label);
      ambiguity +=
          column.reduce_max([&](int k) { return argmax_slot == to_float(k) ? V{} : mean(k); });
    }
  }
  V value = score == Score::bald      ? (entropy - entropy_sum.sum * inverse_count) * kLn2
            : score == Score::entropy ? entropy * kLn2
                                      : ambiguity;
  value = value > 0 ? value : V{};
  const auto is_valid = entropy_sum.sum == entropy_sum.sum;
  return {is_valid ? value : splat<V>(kNan), is_valid ? label : V{}};
}

}  // namespace
}  // namespace dal3d
