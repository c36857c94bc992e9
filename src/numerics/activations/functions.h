// The functions that activations are made of. A fast_ form runs on the special-function units.
#pragma once

#include "numerics/arithmetic.h"

namespace narrowmm::formats {

inline float normal_distribution(float x) { return 0.5F * complementary_erf(x * -0.70710678F); }

// (1 + tanh(u)) / 2 is sigmoid(2u), which does not cancel for negative u.
inline float normal_distribution_by_tanh(float x) {
  return sigmoid(2 * 0.7978845608F * (x + 0.044715F * x * x * x));
}

inline float normal_density(float x) { return 0.39894228F * exponential(-0.5F * x * x); }

// The derivative of normal_distribution_by_tanh(x), which is `value`.
inline float normal_density_by_tanh(float x, float value) {
  return value * (1 - value) * 2 * 0.7978845608F * (1 + 3 * 0.044715F * x * x);
}

inline float within(float x, float limit) { return at_most(at_least(x, -limit), limit); }
inline bool is_beyond(float x, float limit) { return x > limit || x < -limit; }

#ifdef __CUDA_ARCH__
// Unlike fminf and fmaxf, these pass NaN on.
inline float fast_at_most(float x, float bound) {
  asm("min.NaN.f32 %0, %0, %1;" : "+f"(x) : "f"(bound));
  return x;
}
inline float fast_at_least(float x, float bound) {
  asm("max.NaN.f32 %0, %0, %1;" : "+f"(x) : "f"(bound));
  return x;
}
inline float fast_within(float x, float limit) {
  return fast_at_least(fast_at_most(x, limit), -limit);
}

inline float fast_reciprocal(float x) {
  asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

// sigmoid(slope * x). tanh.approx would be quicker, but loses the small values of the left tail.
inline float fast_sigmoid(float slope, float x) {
  float value = slope * -kLog2E * x;
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(value));
  return fast_reciprocal(value + 1);
}

inline float fast_normal_distribution(float x) { return 0.5F + 0.5F * erff(x * 0.70710678F); }

inline float fast_normal_distribution_by_tanh(float x) {
  return fast_sigmoid(2 * 0.7978845608F, x + 0.044715F * x * x * x);
}
#endif

}  // namespace narrowmm::formats
