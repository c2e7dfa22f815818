// Reduces T passes over C classes to one score for each cell (a pixel, point, ROI or sample).
#pragma once

#include "common/dtype.h"

namespace dal3d {

enum class Score { bald, entropy, margin, variation_ratio };

// Log-probabilities are treated as logits.
enum class Kind { logits, probs, sigmoid };

// [pass_count, frame_count, class_count, cell_count], with strides in elements.
struct Outputs {
  const void* data;
  Dtype dtype;
  int64_t pass_count, frame_count, class_count, cell_count;
  int64_t pass_stride, frame_stride, class_stride, cell_stride;
};

// All are [frame_count, cell_count]. A masked-out cell gets score 0 and label -1 for any input. A
// cell whose input is not a distribution (NaN, a logit of +inf, a negative probability) scores NaN.
struct CellScores {
  const bool* mask;  // null keeps all
  float* scores;
  int32_t* labels;  // argmax of the mean prediction; for variation ratio, of the votes
};

struct Uncertainty {
  Outputs outputs;
  Kind kind;
  Score score;
  // For streaming: `state` is read if previous_pass_count > 0, and written if out.scores is null.
  int64_t previous_pass_count;
  float* state;  // [frame_count, class_count + 2, cell_count]
  CellScores out;
};

}  // namespace dal3d
