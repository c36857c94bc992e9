// The activations of numerics/activations/activation_math.h, on the special-function units.
#pragma once

#include "narrowmm/activation.h"

namespace narrowmm {

struct ActivationNumbers {
  float alpha;
  float beta;
  float limit;
  float input_scale;
};

// Unlike fminf and fmaxf, these pass NaN on.
inline float smaller(float a, float b) {
  asm("min.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
  return a;
}
inline float larger(float a, float b) {
  asm("max.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
  return a;
}

// sigmoid(slope * x). tanh.approx would be quicker, but loses the small values of the left tail.
inline float fast_sigmoid(float slope, float x) {
  float value = slope * -1.44269504F * x;
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(value));
  value += 1;
  asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(value));
  return value;
}

template <bool kTanh>
float normal_distribution(float x) {
  if constexpr (kTanh) return fast_sigmoid(2 * 0.7978845608F, x + 0.044715F * x * x * x);
  return 0.5F + 0.5F * erff(x * 0.70710678F);
}

template <ActivationKind kKind, bool kPlain>
float activate_gated(float gate, float up, const ActivationNumbers& n) {
  const float z = kPlain ? gate : n.input_scale * smaller(gate, n.limit);
  const float linear = kPlain ? up : larger(smaller(up, n.limit), -n.limit) + n.beta;
  if constexpr (kKind == ActivationKind::kSwiglu) return linear * (z * fast_sigmoid(n.alpha, z));
  return linear * (z * normal_distribution<kKind == ActivationKind::kGegluTanh>(n.alpha * z));
}

template <ActivationKind kKind>
float activate(float value, const ActivationNumbers& n) {
  const float x = n.input_scale * value;
  if constexpr (kKind == ActivationKind::kRelu2) return larger(x, 0) * larger(x, 0);
  return x * normal_distribution<kKind == ActivationKind::kGeluTanh>(x);
}

}  // namespace narrowmm
