// The activation as a kernel of its own, for a layer that adds to its inputs or saves them.
#pragma once

#include "cuda/kernels/common/collectives.cuh"
#include "cuda/kernels/layer/value_runs.cuh"
#include "cuda/kernels/ptx/dependent_launch.cuh"
#include "numerics/activations/activation_list.h"

namespace narrowmm::stages {

inline ValueRun load_sums(const ActivationInput& input, int row, int channel) {
  if (input.step == 1) return load_run(input.sums, 0, row, channel);
  ValueRun sums;
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const ValueRun both = load_run(input.sums, 0, row, 2 * channel + half * kValueRun);
#pragma unroll
    for (int i = 0; i < kValueRun / 2; ++i) {
      sums[half * kValueRun / 2 + i] = input.first == 0 ? both[2 * i] : both[2 * i + 1];
    }
  }
  return sums;
}

inline ValueRun load_input(const ActivationInput& input, int64_t slot, int row, int channel) {
  if (row < 0 || input.sums.columns == 0) return {};
  ValueRun sums = load_sums(input, row, channel);
  if (input.addend.columns == 0) return sums;
  const ValueRun addends = load_run(input.addend, 0, slot, channel);
#pragma unroll
  for (int i = 0; i < kValueRun; ++i) sums[i] += addends[i];
  return sums;
}

// A warp takes kWarpRunColumns channels of a slot at a time.
template <int kKind>
__global__ void __launch_bounds__(kRowThreads, 3)
    activate_kernel(const __grid_constant__ ActivateParams params) {
  release_successor();
  wait_for_predecessor();
  const int64_t segments = (params.out.columns + kWarpRunColumns - 1) / kWarpRunColumns;
  for (int64_t item = grid_thread() / kWarpLanes; item < params.out.rows * segments;
       item += grid_threads() / kWarpLanes) {
    const int64_t slot = item / segments;
    const int channel =
        static_cast<int>(item - slot * segments) * kWarpRunColumns + lane_index() * kValueRun;
    const int row = params.slot_to_row[slot];
    const int batch = row < 0 ? 0 : params.row_batch[row];
    const ValueRun gate = load_input(params.gate, slot, row, channel);
    const ValueRun up = load_input(params.up, slot, row, channel);
    const auto numbers = formats::read_activation(params.activation, batch);
    const float output_scale = formats::read_per_batch(params.output_scale, batch);
    ValueRun results;
#pragma unroll
    for (int i = 0; i < kValueRun; ++i) {
      const float value = formats::fast_activation<ActivationKind{kKind}>(gate[i], up[i], numbers);
      results[i] = row < 0 ? 0 : value * output_scale;
    }
    store_run(params.gate.saved, slot, channel, gate);
    store_run(params.up.saved, slot, channel, up);
    store_run(params.saved, slot, channel, results);
    if (row >= 0) store_run(params.out, row, channel, results);
  }
}

}  // namespace narrowmm::stages
