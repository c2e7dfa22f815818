#include "projection/kernel.cuh"

namespace dal3d {
namespace {

template <class Op>
void project_scans(const Op& mapping, const Context& context) {
  const Projection& op = get_projection(mapping);
  const int64_t pixel_count = int64_t{op.height} * op.width;
  Key* keys = context.allocate_scratch<Key>(op.scans.count * pixel_count);
  fill_bytes(context, keys, 0xff, op.scans.count * pixel_count);
  launch(context, scatter_kernel<Op>, count_point_blocks(op.scans), kPointBlockSize, 0, mapping,
         keys);
  launch(context, gather_kernel, op.scans.count * ceil_div(pixel_count, kPointBlockSize),
         kPointBlockSize, 0, op, keys);
}

}  // namespace

template <>
void run_gpu(const Projection& op, const Context& context) {
  project_scans(op, context);
}

template <>
void run_gpu(const TableProjection& op, const Context& context) {
  project_scans(op, context);
}

}  // namespace dal3d
