// Boxes on the CPU, as an array of structs and as packs with one box per lane.
#pragma once

#include "common/lanes.h"
#include "common/oriented_box.h"

namespace dal3d {
namespace {

using BoxPack = OrientedBox<Floats>;
constexpr int kBoxFloats = sizeof(OrientedBox<float>) / sizeof(float);

// Returns the pack whose lane l is get_box(l).
template <class GetBox>
DAL3D_INLINE BoxPack gather_box_pack(GetBox get_box) {
  Floats fields[kBoxFloats / 4][4];
  DAL3D_UNROLL
  for (int part = 0; part < kBoxFloats / 4; ++part) {
    gather_four_columns(
        [&](int lane) { return reinterpret_cast<const float*>(&get_box(lane)) + 4 * part; },
        fields[part]);
  }
  const auto& [f, g, h] = fields;
  return {f[0], f[1], f[2], f[3], g[0], g[1], g[2], g[3], h[0], h[1], h[2], h[3]};
}

// The same boxes in both layouts, padded to whole packs with empty boxes.
struct PackedBoxes {
  BoxPack* packs;
  OrientedBox<float>* boxes;

  static PackedBoxes allocate(const Context& context, int64_t count) {
    BoxPack* packs = context.allocate_scratch<BoxPack>(2 * count);
    return {packs, reinterpret_cast<OrientedBox<float>*>(packs + count)};
  }

  PackedBoxes slice_from(int64_t pack) const { return {packs + pack, boxes + pack * kLanes}; }

  // Fills pack number `pack` from a list of `count` boxes, where box i is get_box(i).
  template <class GetBox>
  void fill(int64_t pack, int64_t count, GetBox get_box) const {
    const int64_t first = pack * kLanes;
    for (int64_t i = first; i < first + kLanes; ++i) {
      boxes[i] = i < count ? get_box(i) : make_empty_box();
    }
    packs[pack] = gather_box_pack([&](int lane) -> auto& { return boxes[first + lane]; });
  }
};

}  // namespace
}  // namespace dal3d
