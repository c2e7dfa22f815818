// A task iterates down a narrow vertical strip of the image, with one pixel per lane. The rows
// under the filter stay in a ring buffer, so that each is loaded and transposed once.
#include "common/columns.h"
#include "common/parallel.h"
#include "head/contract.h"
#include "uncertainty/column.h"

namespace dal3d {
namespace {

constexpr int kStripVectors = 2;  // with kClassBlock, gives eight independent sums
constexpr int kStripPixels = kStripVectors * kLanes;
constexpr int kTaskRows = 32;

// Returns the floats per ring row: the strip, and the halo of a filter of `size`.
constexpr int get_pitch(int size) { return kStripPixels + (size > 1 ? kLanes : 0); }

using Responses = Floats[kClassBlock][kStripVectors];

// For each pass, the dropped channels to subtract from the total, or the kept channels if they are
// fewer.
struct ChannelLists {
  int32_t* channels;   // [pass_count, channels]
  int32_t* counts;     // [pass_count]
  bool* is_kept_list;  // [pass_count]
};

ChannelLists build_channel_lists(const Head& op, const Context& context) {
  const int64_t channels = op.features.channels;
  const ChannelLists lists{context.allocate_scratch<int32_t>(op.pass_count * channels),
                           context.allocate_scratch<int32_t>(op.pass_count),
                           context.allocate_scratch<bool>(op.pass_count)};
  for (int t = 0; t < op.pass_count; ++t) {
    const auto kept = [&](int64_t k) {
      return op.keep[(t / kPassBlock * channels + k) * kPassBlock + t % kPassBlock] != 0;
    };
    int64_t kept_count = 0;
    for (int64_t k = 0; k < channels; ++k) kept_count += kept(k);
    lists.is_kept_list[t] = 2 * kept_count < channels;
    lists.counts[t] = 0;
    for (int64_t k = 0; k < channels; ++k) {
      if (kept(k) == lists.is_kept_list[t]) lists.channels[t * channels + lists.counts[t]++] = k;
    }
  }
  return lists;
}

struct Workspace {
  float* ring;           // [size, channels, pitch]
  Responses* responses;  // [channels], for 3x3
  Floats* logits;        // [pass_count, kStripVectors, padded_class_count]
  Floats* sums;          // [class_count]
};

// Copies columns [left, left + count) of `row` to `dst` as floats, with zeros outside the image.
template <int kPitch>
void load_row(const Features& in, int64_t frame, int64_t row, int64_t left, int count, float* dst) {
  const int64_t begin = max_value<int64_t>(left, 0), end = min_value(left + count, in.width);
  if (row < 0 || row >= in.height || end - begin < count) {
    memset(dst, 0, in.channels * kPitch * sizeof(float));
    if (row < 0 || row >= in.height) return;
  }
  dispatch_dtype(in.dtype, in.data, [&](const auto* src) {
    src += frame * in.frame_stride + row * in.row_stride;
    for (int64_t x = begin; x < end; x += kLanes) {
      // The last vector overlaps the previous one, to avoid a partial load.
      const int64_t offset = max_value(begin, min_value(x, end - kLanes));
      load_columns(src + offset * in.column_stride, end - offset, in.column_stride, in.channels,
                   in.channel_stride,
                   [&](int64_t k, Floats v) { store(dst + k * kPitch + (offset - left), v); });
    }
  });
}

// Calls callback(c, v) for each element of a Responses.
template <class Callback>
DAL3D_INLINE void for_each_sum(Callback callback) {
  DAL3D_UNROLL
  for (int i = 0; i < kClassBlock * kStripVectors; ++i) {
    callback(i / kStripVectors, i % kStripVectors);
  }
}

// Adds the response of channel `k` for one class block to `sums`, or assigns it if kAssign.
template <int kSize, bool kAssign>
DAL3D_INLINE void apply_filter(const float* filters, const float* const (&rows)[kSize], int64_t k,
                               Responses& sums) {
  filters += k * kClassBlock * count_filter_floats(kSize);
  DAL3D_UNROLL
  for (int tap = 0; tap < kSize * kSize; ++tap) {
    Floats x[kStripVectors];
    DAL3D_UNROLL
    for (int v = 0; v < kStripVectors; ++v) {
      x[v] = load<Floats>(rows[tap / kSize] + k * get_pitch(kSize) + tap % kSize + v * kLanes);
    }
    for_each_sum([&](int c, int v) __attribute__((always_inline)) {
      const Floats weight = splat<Floats>(filters[c * count_filter_floats(kSize) + tap]);
      sums[c][v] = kAssign && tap == 0 ? x[v] * weight : mul_add(x[v], weight, sums[c][v]);
    });
  }
}

// Writes one class block of every pass's logits. A 3x3 filter's responses are stored. A 1x1
// filter's are recomputed, which costs the same as adding them and needs a quarter of the cache.
template <int kSize>
DAL3D_INLINE void compute_logits(const Head& op, const ChannelLists& lists, int first_class,
                                 const float* const (&rows)[kSize], Workspace workspace) {
  const int64_t channel_count = op.features.channels;
  const int64_t padded_class_count = round_up(op.class_count, kClassBlock);
  const float* filters = op.weights + first_class * channel_count * count_filter_floats(kSize);
  Responses* __restrict responses = workspace.responses;
  Responses total{};
  for (int64_t k = 0; k < channel_count; ++k) {
    if constexpr (kSize == 1) {
      apply_filter<kSize, false>(filters, rows, k, total);
    } else {
      Responses sums;
      apply_filter<kSize, true>(filters, rows, k, sums);
      for_each_sum(
          [&](int c, int v) { responses[k][c][v] = sums[c][v], total[c][v] += sums[c][v]; });
    }
  }
  for (int t = 0; t < op.pass_count; ++t) {
    Responses list_sum{};
    const int32_t* channels = lists.channels + t * channel_count;
    for (int j = 0; j < lists.counts[t]; ++j) {
      const int64_t k = channels[j];
      if constexpr (kSize == 1) {
        apply_filter<kSize, false>(filters, rows, k, list_sum);
      } else {
        for_each_sum([&](int c, int v) { list_sum[c][v] += responses[k][c][v]; });
      }
    }
    for_each_sum([&](int c, int v) __attribute__((always_inline)) {
      // Multiplying by zero propagates a NaN in a dropped channel, as dropout does.
      const Floats kept =
          lists.is_kept_list[t] ? total[c][v] * 0 + list_sum[c][v] : total[c][v] - list_sum[c][v];
      workspace.logits[(t * kStripVectors + v) * padded_class_count + first_class + c] =
          kept + op.bias[first_class + c];
    });
  }
}

// Scores each anchor of vector `v` of the strip. Its first `count` lanes are the pixels from
// `offset` in the flattened frames.
void score_anchors(const Head& op, Workspace workspace, int v, int64_t offset, int count) {
  const int64_t padded_class_count = round_up(op.class_count, kClassBlock);
  const int class_count = op.class_count / op.anchor_count;
  for (int anchor = 0; anchor < op.anchor_count; ++anchor) {
    LaneColumn column{nullptr, workspace.sums, class_count};
    column.for_each_slot([&](int k) { column.sum(k) = Floats{}; });
    KahanSum<Floats> entropy_sum;
    for (int t = 0; t < op.pass_count; ++t) {
      column.xs =
          workspace.logits + (t * kStripVectors + v) * padded_class_count + anchor * class_count;
      add_pass(op.kind, op.score, column, entropy_sum);
    }
    const auto result = compute_cell_result(op.kind, op.score, op.pass_count, column, entropy_sum);
    const int64_t first_cell = offset * op.anchor_count + anchor;
    if (op.anchor_count == 1) write_cells(op.out, offset, count, result);
    for (int l = 0; op.anchor_count > 1 && l < count; ++l) {
      write_cell(op.out, first_cell + l * op.anchor_count, {result.score[l], result.label[l]});
    }
    for (int k = 0; op.probabilities && k < class_count; ++k) {
      const Floats mean = result.score == result.score ? column.x(k) : kNan;
      float* dst = op.probabilities + first_cell * class_count + k;
      for (int l = 0; l < count; ++l) dst[l * op.class_count] = mean[l];
    }
  }
}

template <int kSize>
void score_strip(const Head& op, const ChannelLists& lists, int64_t frame, int64_t top,
                 int64_t left, Workspace workspace) {
  constexpr int kHalo = kSize / 2, kPitch = get_pitch(kSize);
  const Features& in = op.features;
  const auto get_ring_row = [&](int64_t row) {
    return workspace.ring + (row + kHalo) % kSize * in.channels * kPitch;
  };
  const auto load_ring_row = [&](int64_t row) {
    load_row<kPitch>(in, frame, row, left - kHalo, kStripPixels + 2 * kHalo, get_ring_row(row));
  };
  for (int64_t row = top - kHalo; row < top + kHalo; ++row) load_ring_row(row);
  for (int64_t row = top; row < min_value(top + kTaskRows, in.height); ++row) {
    load_ring_row(row + kHalo);
    const float* rows[kSize];
    for (int i = 0; i < kSize; ++i) rows[i] = get_ring_row(row - kHalo + i);
    for (int c = 0; c < op.class_count; c += kClassBlock) {
      compute_logits<kSize>(op, lists, c, rows, workspace);
    }
    for (int64_t v = 0, x = left; v < kStripVectors && x < in.width; ++v, x += kLanes) {
      score_anchors(op, workspace, v, (frame * in.height + row) * in.width + x,
                    min_value<int64_t>(in.width - x, kLanes));
    }
  }
}

}  // namespace

template <>
void run_cpu<kIsa>(const Head& op, const Context& context) {
  const Features& in = op.features;
  const ChannelLists lists = build_channel_lists(op, context);
  const int64_t padded_class_count = round_up(op.class_count, kClassBlock);
  const int thread_count = choose_thread_count(
      context, in.frame_count * in.height * in.width * in.channels * padded_class_count);
  const int64_t ring = op.size * in.channels * get_pitch(op.size) / kLanes;
  const int64_t responses = op.size == 1 ? 0 : in.channels * kClassBlock * kStripVectors;
  const int64_t logits = op.pass_count * kStripVectors * padded_class_count;
  const int64_t vectors_per_thread = round_up(ring + responses + logits + padded_class_count, 8);
  Floats* memory = context.allocate_scratch<Floats>(thread_count * vectors_per_thread);
  const int64_t strip_count = ceil_div(in.width, kStripPixels);
  const int64_t row_block_count = ceil_div(in.height, kTaskRows);
  parallel_for(thread_count, in.frame_count * row_block_count * strip_count,
               [&](int64_t task, int thread) {
                 Floats* thread_memory = memory + thread * vectors_per_thread;
                 const Workspace workspace{reinterpret_cast<float*>(thread_memory),
                                           reinterpret_cast<Responses*>(thread_memory + ring),
                                           thread_memory + ring + responses,
                                           thread_memory + ring + responses + logits};
                 const auto score = op.size == 1 ? score_strip<1> : score_strip<3>;
                 score(op, lists, task / strip_count / row_block_count,
                       task / strip_count % row_block_count * kTaskRows,
                       task % strip_count * kStripPixels, workspace);
               });
}

}  // namespace dal3d
