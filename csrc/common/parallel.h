// Threads, through the OpenMP runtime that torch has loaded.
#pragma once

#include <omp.h>

#include "common/op.h"

namespace dal3d {
namespace {

// Returns the thread count for `element_count` cheap elements: all threads or one, because OpenMP
// stops and restarts threads whenever the team size changes.
inline int choose_thread_count(const Context& context, int64_t element_count) {
  return element_count < 16384 ? 1 : context.threads;
}

// Calls work(task, thread) for each task, with thread < thread_count. `work` must not throw.
template <class Work>
void parallel_for(int thread_count, int64_t task_count, Work work) {
  if (thread_count == 1 || task_count <= 1) {
    for (int64_t task = 0; task < task_count; ++task) work(task, 0);
    return;
  }
  const int64_t grain = ceil_div(task_count, 32 * thread_count);
#pragma omp parallel for num_threads(thread_count) schedule(dynamic, grain)
  for (int64_t task = 0; task < task_count; ++task) work(task, omp_get_thread_num());
}

}  // namespace
}  // namespace dal3d
