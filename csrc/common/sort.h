// Sorting on the GPU.
#pragma once

#include "common/op.h"

namespace dal3d {

// Stable sort of fewer than 2^31 pairs by the low `bits` bits of their keys.
void sort_pairs(const Context& context, const int32_t* keys, const int32_t* values, int64_t count,
                int bits, int32_t* sorted_keys, int32_t* sorted_values);

}  // namespace dal3d
