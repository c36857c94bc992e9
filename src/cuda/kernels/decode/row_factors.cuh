// What a row's sum is multiplied by, and what is then added.
#pragma once

#include "cuda/kernels/common/float_access.cuh"
#include "cuda/kernels/decode/variant.cuh"

namespace narrowmm::stages::decode {

struct alignas(8) RowFactors {
  float scale;
  float bias;
};

// These loads miss every cache. Widening is a separate step, so that they overlap with others.
template <class V>
struct StoredFactors {
  static StoredFactors load(const Params& params, const Operand& operand, int expert, int row) {
    const int stored_row = operand.matrix.row_map.first + row * operand.matrix.row_map.step;
    const auto bits_of = [&](const Vector& vector) {
      if (!vector.data) return 0U;
      return load_bits(vector.format, vector.data, expert * vector.batch_stride + stored_row);
    };
    return {V::Units::load_row_scale(params, operand.matrix, expert, row),
            formats::read_global_scale(operand.matrix, expert), bits_of(operand.channel_scale),
            bits_of(operand.bias)};
  }

  RowFactors widened(const Operand& operand) const {
    float scale = V::Units::row_scale(row_scale) * global_scale;
    if (operand.channel_scale.data) scale *= widen(operand.channel_scale.format, channel_scale);
    return {scale, widen(operand.bias.format, bias)};
  }

  uint32_t row_scale;
  float global_scale;
  uint32_t channel_scale;
  uint32_t bias;
};

}  // namespace narrowmm::stages::decode
