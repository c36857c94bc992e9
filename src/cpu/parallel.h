// Sharing work among OpenMP's threads. No result may depend on which thread takes a task.
#pragma once

#include <cstdint>

namespace narrowmm::cpu {

// Below this many elements, waking the other threads costs more than it saves.
inline constexpr int64_t kLeastParallelElements = 1 << 15;

constexpr int64_t divide_up(int64_t a, int64_t b) { return (a + b - 1) / b; }
constexpr int64_t round_up(int64_t a, int64_t b) { return divide_up(a, b) * b; }

template <class Body>
void parallel_for(int64_t tasks, int64_t elements_per_task, const Body& body) {
  const bool is_large = tasks > 1 && tasks * elements_per_task >= kLeastParallelElements;
#pragma omp parallel for schedule(guided) if (is_large)
  for (int64_t task = 0; task < tasks; ++task) body(task);
}

// Calls body(batch, i) for each i below `count` in each batch.
template <class Body>
void parallel_for(int64_t batches, int64_t count, int64_t elements_per_task, const Body& body) {
  parallel_for(batches * count, elements_per_task,
               [&](int64_t task) { body(task / count, task % count); });
}

}  // namespace narrowmm::cpu
