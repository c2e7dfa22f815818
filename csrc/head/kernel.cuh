// One block per tile of pixels in one row. First a thread computes one class of four pixels,
// summing the kept responses of kPassBlock passes in registers. The logits are then transposed
// through shared memory to one lane group per pixel and anchor, which accumulates the score.
#pragma once

#include "head/contract.h"
#include "uncertainty/column.cuh"

namespace dal3d {
namespace {

constexpr int kMaxThreads = 256;
constexpr int kThreadPixels = 4;
constexpr int kHeadSlots = 8;        // classes per lane, when scoring
constexpr int kTransposePasses = 5;  // in shared memory at once

struct HeadTile {
  int pixel_count;  // a power of two
  int group_size;   // lanes that score one anchor of a pixel
  int channels;     // staged at once

  // Floats per staged row: the pixels, a halo of two, and padding to 16 bytes.
  DAL3D_INLINE int get_pitch() const { return pixel_count + 4; }
  // An odd number of 16-byte units between channels avoids bank conflicts for channels-last input.
  DAL3D_INLINE int get_channel_pitch(int size) const { return size * get_pitch() | 4; }
};

// Copies `count` channels of the patch under the filters, as floats, with zeros outside the image.
template <int kSize, class T>
__device__ __forceinline__ void stage_patch(const Features& in, const HeadTile tile, const T* src,
                                            int count, int row, int left, float* patch) {
  const int columns = tile.pixel_count + kSize - 1;
  // Adjacent threads advance along whichever of channels and columns has the smaller stride.
  const bool by_channel = in.channel_stride < in.column_stride;
  const int inner = by_channel ? count : columns;
  const float inner_reciprocal = reciprocal(inner);
  for (int i = threadIdx.x; i < count * columns; i += blockDim.x) {
    const int outer = to_int((i + 0.5f) * inner_reciprocal), inner_index = i - outer * inner;
    const int k = by_channel ? inner_index : outer, column = by_channel ? outer : inner_index;
    const int x = left + column - kSize / 2;
    const int64_t offset = k * in.channel_stride + x * in.column_stride;
    float values[kSize];
    DAL3D_UNROLL
    for (int r = 0; r < kSize; ++r) {
      const int y = row + r - kSize / 2;
      const bool inside = x >= 0 && x < in.width && y >= 0 && y < in.height;
      values[r] = inside ? widen(src[offset + y * in.row_stride]) : 0;
    }
    DAL3D_UNROLL
    for (int r = 0; r < kSize; ++r) {
      patch[k * tile.get_channel_pitch(kSize) + r * tile.get_pitch() + column] = values[r];
    }
  }
}

template <int kCount>
__device__ __forceinline__ void load_aligned(const float* src, float (&dst)[kCount]) {
  if constexpr (kCount == 1) {
    dst[0] = *src;
  } else {
    DAL3D_UNROLL
    for (int i = 0; i < kCount; i += 4) {
      const float4 v = *reinterpret_cast<const float4*>(src + i);
      dst[i] = v.x, dst[i + 1] = v.y, dst[i + 2] = v.z, dst[i + 3] = v.w;
    }
  }
}

// Adds one channel's response to the logits of each pass that keeps it.
template <int kSize>
__device__ __forceinline__ void add_channel(const float* patch, int pitch, const float* filter,
                                            const float* keep,
                                            float (&logits)[kPassBlock][kThreadPixels]) {
  float weights[count_filter_floats(kSize)], kept[kPassBlock], response[kThreadPixels] = {};
  load_aligned(filter, weights);
  load_aligned(keep, kept);
  DAL3D_UNROLL
  for (int r = 0; r < kSize; ++r) {
    float x[kSize == 1 ? 4 : 8];
    load_aligned(patch + r * pitch, x);
    DAL3D_UNROLL
    for (int i = 0; i < kSize * kThreadPixels; ++i) {
      const int tap = i / kThreadPixels, q = i % kThreadPixels;
      response[q] = mul_add(x[q + tap], weights[r * kSize + tap], response[q]);
    }
  }
  DAL3D_UNROLL
  for (int t = 0; t < kPassBlock; ++t) {
    DAL3D_UNROLL
    for (int q = 0; q < kThreadPixels; ++q) {
      logits[t][q] = mul_add(response[q], kept[t], logits[t][q]);
    }
  }
}

// Shared memory stores the patch, [tile.channels, channel_pitch], and is then reused for the
// logits, [kTransposePasses, class_count, pitch].
template <int kSize>
__global__ void __launch_bounds__(kMaxThreads, 2) head_kernel(const Head op, const HeadTile tile) {
  const Features& in = op.features;
  const unsigned tiles_per_row = ceil_div(in.width, tile.pixel_count);
  const unsigned line = blockIdx.x / tiles_per_row;
  const unsigned height = in.height;
  const int left = blockIdx.x % tiles_per_row * tile.pixel_count, row = line % height;
  const int channels = in.channels;
  const int threads_per_class = tile.pixel_count / kThreadPixels;
  const int first_pixel = threadIdx.x % threads_per_class * kThreadPixels;
  const bool has_class = static_cast<int>(threadIdx.x) / threads_per_class < op.class_count;
  const int class_index = has_class ? threadIdx.x / threads_per_class : 0;
  // Scoring shuffles, so it needs full warps; out-of-range groups repeat the last cell.
  const int cell_count = tile.pixel_count * op.anchor_count;
  const bool is_scoring = threadIdx.x < round_up(cell_count * tile.group_size, kWarpSize);
  const int cell = min_value<int>(threadIdx.x / tile.group_size, cell_count - 1);
  const int pixel = cell / op.anchor_count, cell_class_count = op.class_count / op.anchor_count;
  const int first_logit = cell % op.anchor_count * cell_class_count * tile.get_pitch() + pixel;
  float* shared = get_shared_memory<float>();

  ThreadColumn<kHeadSlots> column{
      tile.group_size, static_cast<int>(threadIdx.x) % tile.group_size, {}, {}};
  KahanSum<float> entropy_sum;
  for (int first_pass = 0; first_pass < op.pass_count; first_pass += kPassBlock) {
    float logits[kPassBlock][kThreadPixels] = {};
    for (int first = 0; first < channels; first += tile.channels) {
      const int count = min_value(tile.channels, channels - first);
      __syncthreads();
      dispatch_dtype(in.dtype, in.data, [&](const auto* src) {
        src += line / height * in.frame_stride + first * in.channel_stride;
        stage_patch<kSize>(in, tile, src, count, row, left, shared);
      });
      __syncthreads();
      const float* filter =
          op.weights + ((int64_t{class_index} / kClassBlock * channels + first) * kClassBlock +
                        class_index % kClassBlock) *
                           count_filter_floats(kSize);
      const float* keep = op.keep + int64_t{first_pass} * channels + first * kPassBlock;
      const float* patch = shared + first_pixel;
      for (int k = 0; k < count; ++k) {
        add_channel<kSize>(patch, tile.get_pitch(), filter, keep, logits);
        patch += tile.get_channel_pitch(kSize);
        filter += kClassBlock * count_filter_floats(kSize);
        keep += kPassBlock;
      }
    }
    const float bias = op.bias[class_index];
    const int pass_count = min_value(kPassBlock, op.pass_count - first_pass);
    for (int first_transposed = 0; first_transposed < pass_count;
         first_transposed += kTransposePasses) {
      __syncthreads();
      DAL3D_UNROLL
      for (int t = 0; t < kPassBlock; ++t) {
        if (!has_class || t / kTransposePasses * kTransposePasses != first_transposed) continue;
        float* dst =
            shared + (t % kTransposePasses * op.class_count + class_index) * tile.get_pitch();
        *reinterpret_cast<float4*>(dst + first_pixel) = {logits[t][0] + bias, logits[t][1] + bias,
                                                         logits[t][2] + bias, logits[t][3] + bias};
      }
      __syncthreads();
      for (int t = 0; is_scoring && t < min_value(kTransposePasses, pass_count - first_transposed);
           ++t) {
        column.read(shared + t * op.class_count * tile.get_pitch() + first_logit, tile.get_pitch(),
                    cell_class_count, -kInfinity);
        add_pass(op.kind, op.score, column, entropy_sum);
      }
    }
  }
  if (!is_scoring) return;
  const auto result = compute_cell_result(op.kind, op.score, op.pass_count, column, entropy_sum);
  if (static_cast<int>(threadIdx.x) / tile.group_size != cell || left + pixel >= in.width) return;
  const int64_t offset = (line * in.width + left) * op.anchor_count + cell;
  if (column.lane_in_group == 0) write_cell(op.out, offset, result);
  if (!op.probabilities) return;
  column.for_each_slot([&](int k) {
    if (column.get_class(k) >= cell_class_count) return;
    op.probabilities[offset * cell_class_count + column.get_class(k)] =
        result.score == result.score ? column.x(k) : kNan;
  });
}

}  // namespace
}  // namespace dal3d
