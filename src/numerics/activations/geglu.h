// GELU of the gate, times up.
#pragma once

#include "numerics/activations/trait.h"

namespace narrowmm::formats {

struct Geglu : GatedLinearUnit<Geglu> {
  static constexpr const char* kName = "geglu";

  static float gating(float x) { return normal_distribution(x); }
  static float gating_slope(float x, float /*value*/) { return normal_density(x); }
#ifdef __CUDA_ARCH__
  static float fast_gating(float alpha, float z) { return fast_normal_distribution(alpha * z); }
#endif
};

}  // namespace narrowmm::formats
