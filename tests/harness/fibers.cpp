#include "fibers.h"

#include <cuda_runtime.h>
#include <ucontext.h>

#include <algorithm>
#include <array>
#include <deque>
#include <memory>
#include <numeric>
#include <random>
#include <stdexcept>
#include <vector>

__align__(16) char dal3d_shared[2 * harness::kSharedBytes];

namespace harness {
namespace {

constexpr size_t kStackBytes = 128 << 10;
constexpr char kPoison = -1;  // NaN as a float of any width

enum class Order { forward, reverse, shuffled };
enum class State { ready, at_barrier, at_exchange, done };

struct Copy {
  void* dst;
  const void* src;
  size_t bytes;
};

struct Fiber {
  std::unique_ptr<char[]> stack{new char[kStackBytes]};
  ucontext_t start;
  void* resume[5];
  bool started;
  State state;
  unsigned mask;
  uint64_t value;
  std::array<uint64_t, 32> lane_values;
  std::deque<std::vector<Copy>> copies;  // the last group is not committed yet
};

Order order = Order::forward;
std::mt19937 rng;
std::deque<Fiber> fibers;
void* scheduler[5];
const std::function<void()>* current_kernel;
const char* fault;

// jump and yield_in_state switch stacks without the system call that swapcontext makes.
[[noreturn, gnu::noinline]] void jump(void** dst) { __builtin_longjmp(dst, 1); }

[[gnu::noinline]] void yield_in_state(State state) {
  Fiber& fiber = fibers[threadIdx.x];
  fiber.state = state;
  if (!__builtin_setjmp(fiber.resume)) jump(scheduler);
}

// A fiber's stack is reused for successive kernel threads.
void run_fiber() {
  for (;;) {
    (*current_kernel)();
    yield_in_state(State::done);
  }
}

[[gnu::noinline]] void resume(unsigned thread) {
  threadIdx = thread;
  if (__builtin_setjmp(scheduler)) return;
  Fiber& fiber = fibers[threadIdx.x];
  if (fiber.started) jump(fiber.resume);
  fiber.started = true;
  getcontext(&fiber.start);
  fiber.start.uc_stack.ss_sp = fiber.stack.get();
  fiber.start.uc_stack.ss_size = kStackBytes;
  makecontext(&fiber.start, run_fiber, 0);
  setcontext(&fiber.start);
}

std::vector<unsigned> make_schedule(unsigned count) {
  std::vector<unsigned> items(count);
  std::iota(items.begin(), items.end(), 0);
  if (order == Order::reverse) std::ranges::reverse(items);
  if (order == Order::shuffled) std::ranges::shuffle(items, rng);
  return items;
}

// Releases the lanes of a warp whose partners have all arrived with the same mask.
bool release_exchanges(unsigned first) {
  bool released = false;
  for (unsigned thread = first; thread < first + 32; ++thread) {
    if (fibers[thread].state != State::at_exchange) continue;
    const unsigned mask = fibers[thread].mask;
    std::array<uint64_t, 32> lane_values;
    lane_values.fill(~uint64_t{0});
    bool complete = mask >> thread % 32 & 1;
    for (unsigned lane = 0; complete && lane < 32; ++lane) {
      const Fiber& partner = fibers[first + lane];
      if (!(mask >> lane & 1)) continue;
      complete = partner.state == State::at_exchange && partner.mask == mask;
      lane_values[lane] = partner.value;
    }
    for (unsigned lane = 0; complete && lane < 32; ++lane) {
      if (!(mask >> lane & 1)) continue;
      fibers[first + lane].lane_values = lane_values;
      fibers[first + lane].state = State::ready;
    }
    released |= complete;
  }
  return released;
}

// Each warp runs until it blocks before the next starts: the maximum skew that hardware allows.
void run_block(unsigned threads) {
  const auto block = fibers.begin();
  const auto count = [&](State state) {
    return static_cast<unsigned>(std::ranges::count(block, block + threads, state, &Fiber::state));
  };
  for (unsigned thread = 0; thread < threads; ++thread) fibers[thread].copies.assign(1, {});
  do {
    for (unsigned thread = 0; thread < threads; ++thread) fibers[thread].state = State::ready;
    for (const unsigned warp : make_schedule(threads / 32)) {
      const std::vector<unsigned> lanes = make_schedule(32);
      do {
        for (const unsigned lane : lanes) {
          if (fibers[warp * 32 + lane].state == State::ready) resume(warp * 32 + lane);
        }
      } while (release_exchanges(warp * 32));
    }
  } while (count(State::at_barrier) == threads);
  if (count(State::done) < threads) fault = "some threads missed a barrier or a warp operation";
}

}  // namespace

void run_grid(unsigned blocks, unsigned threads, size_t shared_bytes,
              const std::function<void()>& kernel) {
  if (threads == 0 || threads % 32 || threads > 1024 || shared_bytes > kSharedBytes) {
    throw std::runtime_error("a block must have 1 to 32 whole warps and at most 48 KiB");
  }
  if (fibers.size() < threads) fibers.resize(threads);
  gridDim = blocks, blockDim = threads, current_kernel = &kernel, fault = nullptr;
  memset(dal3d_shared, kPoison, sizeof dal3d_shared);
  for (const unsigned block : make_schedule(blocks)) {
    blockIdx = block;
    memset(dal3d_shared, kPoison, shared_bytes);
    run_block(threads);
    if (fault) break;
  }
  if (!std::all_of(dal3d_shared + shared_bytes, std::end(dal3d_shared),
                   [](char byte) { return byte == kPoison; })) {
    fault = "a write went past the end of shared memory";
  }
  if (!fault) return;
  for (Fiber& fiber : fibers) fiber.started = false;
  throw std::runtime_error(fault);
}

void sync_block() { yield_in_state(State::at_barrier); }

const uint64_t* exchange_values(unsigned mask, uint64_t value) {
  Fiber& fiber = fibers[threadIdx.x];
  fiber.mask = mask, fiber.value = value;
  yield_in_state(State::at_exchange);
  return fiber.lane_values.data();
}

void enqueue_copy(void* dst, const void* src, size_t bytes) {
  if ((reinterpret_cast<uintptr_t>(dst) | reinterpret_cast<uintptr_t>(src)) % bytes) {
    fault = "an asynchronous copy is not aligned";
  }
  memset(dst, kPoison, bytes);  // the copy may complete at once, so the old content is invalid
  fibers[threadIdx.x].copies.back().push_back({dst, src, bytes});
}

void commit_copies() { fibers[threadIdx.x].copies.emplace_back(); }

void wait_for_copies(size_t pending_group_count) {
  for (auto& groups = fibers[threadIdx.x].copies; groups.size() > pending_group_count + 1;
       groups.pop_front()) {
    for (const Copy& copy : groups.front()) memcpy(copy.dst, copy.src, copy.bytes);
  }
}

}  // namespace harness

extern "C" [[gnu::visibility("default")]] void harness_set_order(int order) {
  harness::order = static_cast<harness::Order>(order);
  harness::rng.seed(0);
}
