// The steps of a backward that each backend provides, and the arithmetic that they share.
#pragma once

#include "numerics/activations/trait.h"

namespace narrowmm::formats {

// Expands weights into a BF16 slab, which a GEMM then multiplies from their other side:
//   out[b][c][r] = in[first_batch + b][r][first_column + c] * that row's channel scale
struct Transposition {
  Matrix in;
  Vector channel_scale;
  int32_t first_batch = 0;
  int32_t first_column = 0;
  const int32_t* counts = nullptr;  // for each batch of `in`, or null; one with 0 is left out
  Matrix out;                       // its strides are multiples of 16 bytes
};

// Takes a gradient back through the activation. Without slot_to_row, all the matrices have the same
// batches and rows. With it they have a row for each slot, except `gradient`, which is sorted.
struct ActivationGradient {
  Activation activation;
  PerBatch output_scale{1};
  Matrix gate;  // no columns if ungated
  Matrix up;
  Matrix gradient;
  Matrix out;  // the gate's columns, then up's

  const int32_t* slot_to_row = nullptr;
  const int32_t* row_batch = nullptr;
  const int32_t* forward_rows = nullptr;  // by slot; negative if the forward left it out
  const float* slot_weights = nullptr;    // with expert_scale, multiplies `gradient`
  PerBatch expert_scale{1};
  Matrix added_gradient;  // may have no columns
};

// All that one row of an ActivationGradient needs besides its values.
struct GradientRow {
  int64_t source = -1;  // the row of `gradient`; negative if the result is zero
  float weight = 1;
  float output_scale = 1;
  ActivationNumbers numbers;

  GradientRow(const ActivationGradient& step, int64_t batch, int64_t row) : source(row) {
    if (step.slot_to_row != nullptr) {
      source = step.forward_rows[row] < 0 ? -1 : step.slot_to_row[row];
      if (source < 0) return;
      batch = step.row_batch[source];
      weight = step.slot_weights[row] * read_per_batch(step.expert_scale, batch);
    }
    output_scale = read_per_batch(step.output_scale, batch);
    numbers = read_activation(step.activation, batch);
  }

  template <class A>
  Slopes through(float gate, float up, float gradient, float added) const {
    const float result = (gradient * weight + added) * output_scale;
    const Slopes slopes = A::slopes(gate, up, numbers);
    return {result * slopes.gate, result * slopes.up};
  }
};

// out[slot] = dot(tokens[slot / slots_per_token], rows[slot_to_row[slot]]), or 0 with no such row.
struct SlotDots {
  Matrix tokens;
  Matrix rows;
  int32_t slots_per_token = 1;
  const int32_t* slot_to_row = nullptr;
  float* out = nullptr;
};

}  // namespace narrowmm::formats
