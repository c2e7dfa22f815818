// Scores T passes of channel dropout followed by a linear layer, without running the layer T times
// or storing the logits. Each channel's response is computed once, and a pass's logits are the bias
// plus the responses of the channels that it keeps.
#pragma once

#include "uncertainty/contract.h"

namespace dal3d {

constexpr int kClassBlock = 4;
constexpr int kPassBlock = 20;

// Returns the length of a packed filter: size * size taps, padded to 16 bytes for 3x3.
DAL3D_INLINE constexpr int count_filter_floats(int size) { return size == 1 ? 1 : 12; }

// [frame_count, channels, height, width], with strides in elements.
struct Features {
  const void* data;
  Dtype dtype;
  int64_t frame_count, channels, height, width;
  int64_t frame_stride, channel_stride, row_stride, column_stride;
};

// The layer is a size x size convolution of stride 1, zero-padded to keep the image's size. The
// packed arrays are 16-byte aligned, and zero-padded to whole blocks.
struct Head {
  Features features;
  const float* weights;  // [class blocks, channels, kClassBlock, filter floats], times 1 / (1 - p)
  const float* bias;     // [class blocks * kClassBlock]
  const float* keep;     // [pass blocks, channels, kPassBlock]: 1 or 0
  int32_t class_count;   // over all anchors; at most 256
  int32_t size;          // 1 or 3
  int32_t pass_count;
  Kind kind;  // logits or sigmoid
  Score score;
  CellScores out;        // [frame_count, height, width, anchor_count]
  int32_t anchor_count;  // at most 64: consecutive groups of classes, each scored as its own cell
  float* probabilities;  // [frame_count, height, width, class_count]: the mean prediction; or null
};

}  // namespace dal3d
