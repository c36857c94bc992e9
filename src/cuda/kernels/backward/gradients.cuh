// The backward's kernels between its GEMMs: through the activation, the weighted sum and routing.
#pragma once

#include "cuda/kernels/backward/params.h"
#include "cuda/kernels/common/collectives.cuh"
#include "cuda/kernels/layer/value_runs.cuh"
#include "cuda/kernels/ptx/dependent_launch.cuh"
#include "numerics/activations/activation_list.h"
#include "numerics/routing/gradient.h"

namespace narrowmm::stages {

// A warp takes a row at a time.
template <int kKind>
__global__ void __launch_bounds__(kRowThreads, 3)
    activation_gradient_kernel(const __grid_constant__ formats::ActivationGradient step) {
  using A = formats::ActivationOf<ActivationKind{kKind}>;
  wait_for_predecessor();
  release_successor();
  const Matrix& out = step.out;
  const int64_t channels = step.up.columns;
  for (int64_t index = grid_thread() / kWarpLanes; index < out.batches * out.rows;
       index += grid_threads() / kWarpLanes) {
    const int64_t batch = index / out.rows;
    const int64_t row = index - batch * out.rows;
    const formats::GradientRow own(step, batch, row);
    char* const gate_out = row_address(out, batch, row);
    char* const up_out = gate_out + (A::kGated ? channels * float_bytes(out.format) : 0);
    for (int column = lane_index() * kValueRun; column < channels; column += kWarpRunColumns) {
      ValueRun gate{};
      ValueRun up{};
      if (own.source >= 0) {
        gate = load_run(step.gate, batch, row, column);
        up = load_run(step.up, batch, row, column);
        const ValueRun gradient = load_run(step.gradient, batch, own.source, column);
        const ValueRun added = load_run(step.added_gradient, batch, row, column);
#pragma unroll
        for (int i = 0; i < kValueRun; ++i) {
          const formats::Slopes result = own.through<A>(gate[i], up[i], gradient[i], added[i]);
          gate[i] = result.gate;
          up[i] = result.up;
        }
      }
      if constexpr (A::kGated) store_floats(out.format, gate_out, column, channels, gate);
      store_floats(out.format, up_out, column, channels, up);
    }
  }
}

// A warp takes a slot.
template <int kThreads>
__global__ void __launch_bounds__(kThreads, 4)
    slot_dots_kernel(const __grid_constant__ formats::SlotDots step) {
  wait_for_predecessor();
  release_successor();
  const int64_t slot = grid_thread() / kWarpLanes;
  const int64_t token = slot / step.slots_per_token;
  if (token >= step.tokens.rows) return;
  const int row = step.slot_to_row[slot];
  const int64_t columns = row >= 0 && row < step.rows.rows ? step.tokens.columns : 0;
  float sum = 0;
  for (int column = lane_index() * kValueRun; column < columns; column += kWarpRunColumns) {
    const ValueRun left = load_run(step.tokens, 0, token, column);
    const ValueRun right = load_run(step.rows, 0, row, column);
#pragma unroll
    for (int i = 0; i < kValueRun; ++i) sum += left[i] * right[i];
  }
  sum = sum_through_lane(sum);
  if (lane_index() == kWarpLanes - 1) step.out[slot] = sum;
}

// A warp takes a token.
template <int kThreads>
__global__ void __launch_bounds__(kThreads)
    logit_gradient_kernel(const __grid_constant__ formats::LogitGradient step) {
  wait_for_predecessor();
  release_successor();
  const int64_t token = grid_thread() / kWarpLanes;
  if (token < step.logits.rows) write_logit_gradients(step, token, lane_index(), kWarpLanes);
}

}  // namespace narrowmm::stages
