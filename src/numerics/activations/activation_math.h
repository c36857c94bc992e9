// The definition of each activation, in FP32.
#pragma once

#include "narrowmm/activation.h"
#include "numerics/addressing.h"

namespace narrowmm::formats {

// An Activation's numbers for one batch.
struct ActivationNumbers {
  float alpha = 1;
  float beta = 0;
  float limit = kNoLimit;
  float input_scale = 1;
};

inline ActivationNumbers read_activation(const Activation& activation, int64_t batch) {
  return {read_per_batch(activation.alpha, batch), read_per_batch(activation.beta, batch),
          read_per_batch(activation.limit, batch), read_per_batch(activation.input_scale, batch)};
}

inline float normal_distribution(float x) { return 0.5F * complementary_erf(x * -0.70710678F); }

// (1 + tanh(u)) / 2 is sigmoid(2u), which does not cancel for negative u.
inline float normal_distribution_by_tanh(float x) {
  return sigmoid(2 * 0.7978845608F * (x + 0.044715F * x * x * x));
}

inline float gating_function(ActivationKind kind, float x) {
  if (kind == ActivationKind::kSwiglu) return sigmoid(x);
  const bool exact = kind == ActivationKind::kGeglu || kind == ActivationKind::kGelu;
  return exact ? normal_distribution(x) : normal_distribution_by_tanh(x);
}

// `gate` is ignored unless the kind is gated.
inline float activate(ActivationKind kind, const ActivationNumbers& numbers, float gate, float up) {
  if (is_gated(kind)) {
    const float z = numbers.input_scale * at_most(gate, numbers.limit);
    const float linear = at_most(at_least(up, -numbers.limit), numbers.limit) + numbers.beta;
    return linear * (z * gating_function(kind, numbers.alpha * z));
  }
  const float x = numbers.input_scale * up;
  if (kind == ActivationKind::kNone) return x;
  if (kind == ActivationKind::kRelu2) return at_least(x, 0.0F) * at_least(x, 0.0F);
  return x * gating_function(kind, x);
}

}  // namespace narrowmm::formats
