#include "bev/kernel.cuh"

namespace dal3d {

template <>
void run_gpu(const Bev& op, const Context& context) {
  const int64_t cell_count = op.scans.count * op.x.cell_count * op.y.cell_count;
  fill_bytes(context, op.maps, 0, cell_count * (op.z.cell_count + 2));
  Key* keys = context.allocate_scratch<Key>(cell_count);
  fill_bytes(context, keys, 0, cell_count);
  launch(context, scatter_kernel, count_point_blocks(op.scans), kPointBlockSize, 0, op, keys);
  launch(context, finalize_kernel, count_point_blocks(op.scans), kPointBlockSize, 0, op, keys,
         get_density_table());
}

}  // namespace dal3d
