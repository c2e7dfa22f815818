#pragma once

#include "fibers.h"

inline void __pipeline_memcpy_async(void* dst, const void* src, size_t bytes) {
  harness::enqueue_copy(dst, src, bytes);
}
inline void __pipeline_commit() { harness::commit_copies(); }
inline void __pipeline_wait_prior(size_t pending_group_count) {
  harness::wait_for_copies(pending_group_count);
}
