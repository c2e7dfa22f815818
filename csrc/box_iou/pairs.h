// One box against many on the CPU. Few pairs overlap, so candidates are listed first and then
// gathered into full vectors.
#pragma once

#include "box_iou/maths.h"
#include "common/box_pack.h"

namespace dal3d {
namespace {

constexpr int64_t kTilePacks = 1024 / kLanes;  // the fields that are read fit the L1 cache

// The boxes of a tile that may overlap box `a`.
struct OverlapCandidates {
  int count = 0;
  int32_t indices[(kTilePacks + 1) * kLanes];

  DAL3D_INLINE OverlapCandidates(const OrientedBox<float>& a, const BoxPack* packs,
                                 int64_t pack_count) {
    // Compressing lanes costs more than testing them, and most packs have no candidate.
    int32_t hit_packs[kTilePacks], hit_count = 0, index_count = 0;
    for (int32_t p = 0; p < pack_count; ++p) {
      hit_packs[hit_count] = p;
      hit_count += to_bitmask(may_overlap(a, packs[p])) != 0;
    }
    for (int h = 0; h < hit_count; ++h) {
      const int32_t p = hit_packs[h];
      index_count += compress_store(indices + index_count, make_lane_indices() + p * kLanes,
                                    may_overlap(a, packs[p]));
    }
    store(indices + index_count, Ints{});
    count = index_count;
  }

  // Calls callback(index, iou) for each candidate.
  template <class Callback>
  DAL3D_INLINE void for_each_iou(const OrientedBox<float>& a, const OrientedBox<float>* boxes,
                                 Callback callback) const {
    for (int i = 0; i < count; i += kLanes) {
      float iou[kLanes];
      store(iou, compute_iou(a, gather_box_pack(
                                    [&](int lane) -> auto& { return boxes[indices[i + lane]]; })));
      for (int lane = 0; lane < min_value(count - i, kLanes); ++lane) {
        callback(indices[i + lane], iou[lane]);
      }
    }
  }
};

}  // namespace
}  // namespace dal3d
