// The supported floating-point types of network outputs.
#pragma once

#include "common/op.h"

namespace dal3d {

enum class Dtype { float32, float16, bfloat16 };

struct Float16 {
  uint16_t bits;
};
struct BFloat16 {
  uint16_t bits;
};

DAL3D_INLINE constexpr int get_element_size(Dtype dtype) { return dtype == Dtype::float32 ? 4 : 2; }

// Calls callback(data), with `data` cast to a pointer to the element type of `dtype`.
template <class Callback>
DAL3D_INLINE void dispatch_dtype(Dtype dtype, const void* data, Callback callback) {
  if (dtype == Dtype::float32) {
    callback(static_cast<const float*>(data));
  } else if (dtype == Dtype::float16) {
    callback(static_cast<const Float16*>(data));
  } else {
    callback(static_cast<const BFloat16*>(data));
  }
}

}  // namespace dal3d
