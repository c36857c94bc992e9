// SiLU of the gate, times up.
#pragma once

#include "numerics/activations/trait.h"

namespace narrowmm::formats {

struct Swiglu : GatedLinearUnit<Swiglu> {
  static constexpr const char* kName = "swiglu";

  static float gating(float x) { return sigmoid(x); }
  static float gating_slope(float /*x*/, float value) { return value * (1 - value); }
#ifdef __CUDA_ARCH__
  static float fast_gating(float alpha, float z) { return fast_sigmoid(alpha, z); }
#endif
};

}  // namespace narrowmm::formats
