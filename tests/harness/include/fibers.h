// Runs a CUDA block on one host thread. Each CUDA thread is a fiber, which runs until it reaches a
// barrier or a warp operation, so the order of fibers determines the outcome of any race.
#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>

namespace harness {

constexpr size_t kSharedBytes = 48 << 10;

// Throws if the block deadlocks or writes past its shared memory.
void run_grid(unsigned blocks, unsigned threads, size_t shared_bytes,
              const std::function<void()>& kernel);

void sync_block();

// Waits for the lanes in `mask`, and returns the `value` that each of them passed.
const uint64_t* exchange_values(unsigned mask, uint64_t value);

// Asynchronous copies complete as late as the hardware permits: in wait_for_copies.
void enqueue_copy(void* dst, const void* src, size_t bytes);
void commit_copies();
void wait_for_copies(size_t pending_group_count);

}  // namespace harness
