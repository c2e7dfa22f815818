#pragma once

#include "common/maths.h"
#include "variance/contract.h"

namespace dal3d {
namespace {

// Returns the variance of value(0 .. pass_count). Subtracts value(0) first, so that a box far from
// the origin loses no precision. An angle uses wrapped deviations from its circular mean.
template <class V, class Value>
DAL3D_INLINE V compute_variance(int64_t pass_count, bool is_angle, Value value) {
  const V origin = value(0);
  const float count = pass_count;
  V squares = origin - origin;  // NaN unless finite
  if (is_angle) {
    const auto wrap = [](V to_turns) { return to_turns - round_nearest(to_turns); };
    const auto to_turns = [&](int64_t t) { return (value(t) - origin) * (1 / kTwoPi); };
    V sines{}, cosines{};
    for (int64_t t = 0; t < pass_count; ++t) {
      const V u = wrap(to_turns(t));
      sines += compute_sine_turns(u);
      cosines += compute_sine_turns(0.25f - abs_value(u));
    }
    const V mean = compute_atan2(sines, cosines).to_turns();
    for (int64_t t = 0; t < pass_count; ++t) {
      const V deviation = wrap(to_turns(t) - mean) * kTwoPi;
      squares = mul_add(deviation, deviation, squares);
    }
  } else {
    V mean{};
    for (int64_t t = 1; t < pass_count; ++t) mean += value(t) - origin;
    mean /= count;
    for (int64_t t = 0; t < pass_count; ++t) {
      const V deviation = (value(t) - origin) - mean;
      squares = mul_add(deviation, deviation, squares);
    }
  }
  return squares / count;
}

}  // namespace
}  // namespace dal3d
