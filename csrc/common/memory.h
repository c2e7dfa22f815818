// A hint for large results on the CPU.
#pragma once

#include <sys/mman.h>

#include "common/op.h"

namespace dal3d {
namespace {

// malloc creates a new mapping for each result over 32 MiB, and faulting it in with small pages
// takes longer than filling it.
inline void prefer_huge_pages([[maybe_unused]] float* data, [[maybe_unused]] int64_t count) {
#ifdef MADV_HUGEPAGE
  constexpr int64_t kHugePageBytes = 2 << 20;
  const int64_t bytes = count * sizeof(float), start = reinterpret_cast<intptr_t>(data);
  if (bytes < 16 * kHugePageBytes) return;
  const int64_t first = round_up(start, kHugePageBytes);
  madvise(reinterpret_cast<void*>(first), (start + bytes - first) / kHugePageBytes * kHugePageBytes,
          MADV_HUGEPAGE);
#endif
}

}  // namespace
}  // namespace dal3d
