// The activation as a kernel of its own, for a layer that adds to its inputs or saves them.
#pragma once

#include "cuda/kernels/common/collectives.cuh"
#include "cuda/kernels/common/float_access.cuh"
#include "cuda/kernels/layer/params.h"
#include "cuda/kernels/ptx/dependent_launch.cuh"
#include "numerics/activations/activation_list.h"

namespace narrowmm::stages {

inline float load_value(const Matrix& matrix, int64_t row, int column) {
  const char* from = static_cast<const char*>(matrix.data) + row * matrix.row_stride_bytes;
  return widen(matrix.format, load_bits(matrix.format, from, column));
}

// Does nothing for an absent matrix.
inline void store_value(const Matrix& matrix, int64_t row, int column, float value) {
  if (matrix.columns == 0) return;
  char* to = static_cast<char*>(matrix.data) + row * matrix.row_stride_bytes;
  store_float(matrix.format, to, column, value);
}

inline float load_input(const ActivationInput& input, int64_t slot, int row, int channel) {
  if (row < 0 || input.sums.columns == 0) return 0;
  const float sum = load_value(input.sums, row, input.first + channel * input.step);
  return input.addend.columns == 0 ? sum : sum + load_value(input.addend, slot, channel);
}

// A block takes a slot at a time.
template <int kKind>
__global__ void __launch_bounds__(kRowThreads)
    activate_kernel(const __grid_constant__ ActivateParams params) {
  release_successor();
  wait_for_predecessor();
  for (int64_t slot = blockIdx.x; slot < params.out.rows; slot += gridDim.x) {
    const int row = params.slot_to_row[slot];
    const int batch = row < 0 ? 0 : params.row_batch[row];
    const auto numbers = formats::read_activation(params.activation, batch);
    const float output_scale = formats::read_per_batch(params.output_scale, batch);
    for (int channel = threadIdx.x; channel < params.out.columns; channel += kRowThreads) {
      const float gate = load_input(params.gate, slot, row, channel);
      const float up = load_input(params.up, slot, row, channel);
      const float activated = formats::fast_activation<ActivationKind{kKind}>(gate, up, numbers);
      const float result = row < 0 ? 0 : activated * output_scale;
      store_value(params.gate.saved, slot, channel, gate);
      store_value(params.up.saved, slot, channel, up);
      store_value(params.saved, slot, channel, result);
      if (row >= 0) store_value(params.out, row, channel, result);
    }
  }
}

}  // namespace narrowmm::stages
