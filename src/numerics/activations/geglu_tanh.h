// GELU's tanh form of the gate, times up.
#pragma once

#include "numerics/activations/trait.h"

namespace narrowmm::formats {

struct GegluTanh : GatedLinearUnit<GegluTanh> {
  static constexpr const char* kName = "geglu_tanh";

  static float gating(float x) { return normal_distribution_by_tanh(x); }
  static float gating_slope(float x, float value) { return normal_density_by_tanh(x, value); }
#ifdef __CUDA_ARCH__
  static float fast_gating(float alpha, float z) {
    return fast_normal_distribution_by_tanh(alpha * z);
  }
#endif
};

}  // namespace narrowmm::formats
