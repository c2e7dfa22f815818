// A kernel with injectable faults, which the harness must detect. It reverses 64 floats.
#include "common/gpu.cuh"

namespace dal3d {
namespace {

enum class Fault { none, no_barrier, divergent_barrier, past_output, past_shared };

__global__ void reverse_kernel(const float* in, float* out, Fault fault) {
  float* staged = get_shared_memory<float>();
  staged[threadIdx.x] = in[threadIdx.x];
  if (fault == Fault::past_shared) staged[threadIdx.x + 1] = in[(threadIdx.x + 1) % 64];
  const bool skips = fault == Fault::divergent_barrier && threadIdx.x == 5;
  if (fault != Fault::no_barrier && !skips) __syncthreads();
  out[threadIdx.x] = staged[63 - threadIdx.x];
  if (fault == Fault::past_output && threadIdx.x == 63) out[64] = 0;
}

}  // namespace
}  // namespace dal3d

// Returns the harness's error message, or null.
extern "C" [[gnu::visibility("default")]] const char* harness_reverse(const float* in, float* out,
                                                                      int fault) {
  using namespace dal3d;
  static std::string message;
  try {
    launch({}, reverse_kernel, 1, 64, 64 * sizeof(float), in, out, static_cast<Fault>(fault));
    return nullptr;
  } catch (const std::runtime_error& error) {
    return (message = error.what()).c_str();
  }
}
