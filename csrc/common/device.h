// The CUDA runtime, for code that is not compiled by nvcc.
#pragma once

#include <string>

namespace dal3d {

// Makes `device` the current GPU. The caller restores the previous one.
void set_device(int device);

// Returns the runtime version and the compiled architectures. Makes no CUDA call.
std::string describe_cuda_build();

}  // namespace dal3d
