#include "common/device.h"
#include "common/gpu.cuh"

namespace dal3d {
namespace {

std::string format_version(int version) {
  return std::to_string(version / 1000) + "." + std::to_string(version % 1000 / 10);
}

}  // namespace

void set_device(int device) {
  int previous = 0;
  const cudaError_t status = cudaGetDevice(&previous);
  if (status == cudaErrorInsufficientDriver) {
    int driver = 0;
    cudaDriverGetVersion(&driver);
    throw std::runtime_error("dal3d was built with CUDA " + format_version(CUDART_VERSION) +
                             ", but the NVIDIA driver supports " + format_version(driver) +
                             "; update the driver, or reinstall dal3d with an older nvcc on PATH");
  }
  check_cuda(status);
  if (previous != device) check_cuda(cudaSetDevice(device));
}

std::string describe_cuda_build() {
  return format_version(CUDART_VERSION) + " for " DAL3D_ARCHITECTURES;
}

}  // namespace dal3d
