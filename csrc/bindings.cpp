// The Python module. It does not validate arguments: dal3d/ops does.
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include <map>
#include <string_view>
#include <vector>

#include "aggregate/contract.h"
#include "bev/contract.h"
#include "box_iou/contract.h"
#include "centroids/contract.h"
#include "common/device.h"
#include "frustum/contract.h"
#include "grouping/contract.h"
#include "head/contract.h"
#include "nms/contract.h"
#include "points_in_boxes/contract.h"
#include "projection/contract.h"
#include "region_grid/contract.h"
#include "region_reduction/contract.h"
#include "uncertainty/contract.h"
#include "unpack.h"
#include "variance/contract.h"
#include "voxelize/contract.h"

namespace py = pybind11;

namespace dal3d {
namespace {

constexpr int kGpu = -1;  // a back end id distinct from the values of Isa

// Returns the instruction sets that this processor supports, fastest first.
std::vector<std::pair<std::string, int>> list_instruction_sets() {
  std::vector<std::pair<std::string, int>> sets;
  const auto add = [&](const char* name, Isa isa) {
    sets.emplace_back(name, static_cast<int>(isa));
  };
#ifdef __x86_64__
  const bool avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
#ifdef DAL3D_HARNESS
  if (avx2) add("wide_avx2", Isa::wide_avx2);
#else
  if (avx2 && __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512bw") &&
      __builtin_cpu_supports("avx512vl")) {
    add("avx512", Isa::avx512);
  }
  if (avx2) add("avx2", Isa::avx2);
  add("sse2", Isa::baseline);
#endif
#elif !defined(DAL3D_HARNESS)
  add("baseline", Isa::baseline);
#endif
  return sets;
}

template <class Op>
void run(const py::tuple& fields, int backend, const Context& context) {
  const Op op = unpack<Op>(fields);
  py::gil_scoped_release release;
  switch (backend) {
#ifdef DAL3D_GPU
    case kGpu:
      return run_gpu(op, context);
#endif
#ifndef DAL3D_HARNESS
    case static_cast<int>(Isa::baseline):
      return run_cpu<Isa::baseline>(op, context);
#ifdef __x86_64__
    case static_cast<int>(Isa::avx2):
      return run_cpu<Isa::avx2>(op, context);
    case static_cast<int>(Isa::avx512):
      return run_cpu<Isa::avx512>(op, context);
#endif
#elif defined(__x86_64__)
    case static_cast<int>(Isa::wide_avx2):
      return run_cpu<Isa::wide_avx2>(op, context);
#endif
  }
  throw std::invalid_argument("this build has no such back end");
}

const std::map<std::string_view, void (*)(const py::tuple&, int, const Context&)> kOperators = {
    {"aggregate", run<Aggregate>},
    {"head", run<Head>},
    {"projection", run<Projection>},
    {"table_projection", run<TableProjection>},
    {"uncertainty", run<Uncertainty>},
    {"variance", run<Variance>},
    {"bev", run<Bev>},
    {"centroids", run<Centroids>},
    {"grouping", run<Grouping>},
    {"voxelize", run<Voxelize>},
    {"box_iou", run<BoxIou>},
    {"frustum", run<Frustum>},
    {"nms", run<Nms>},
    {"points_in_boxes", run<PointsInBoxes>},
    {"grid_bounds", run<GridBounds>},
    {"grid_slots", run<GridSlots>},
    {"region_reduction", run<RegionReduction>},
};

// allocate(bytes) returns a tensor. The tensors are released on return: torch's allocator reuses
// GPU memory only in stream order, so kernels still in flight are safe.
void dispatch(std::string_view name, const py::tuple& fields, int backend, int threads,
              uintptr_t stream, const py::function& allocate) {
  std::vector<py::object> scratch;
  const Context context{threads, reinterpret_cast<void*>(stream), [&](size_t bytes) {
                          py::gil_scoped_acquire acquire;
                          return unpack<void*>(scratch.emplace_back(allocate(bytes)));
                        }};
  kOperators.at(name)(fields, backend, context);
}

}  // namespace
}  // namespace dal3d

PYBIND11_MODULE(DAL3D_MODULE, module) {
  using namespace dal3d;
  module.def("instruction_sets", list_instruction_sets);
  module.def("run_cpu", [](std::string_view name, const py::tuple& fields, int isa, int threads,
                           const py::function& allocate) {
    dispatch(name, fields, isa, threads, 0, allocate);
  });
#ifdef DAL3D_GPU
  module.attr("cuda_build") = describe_cuda_build();
  module.def("run_gpu", [](std::string_view name, const py::tuple& fields, int device,
                           uintptr_t stream, const py::function& allocate) {
    set_device(device);
    dispatch(name, fields, kGpu, 0, stream, allocate);
  });
#else
  module.attr("cuda_build") = py::none();
#endif
}
