// GELU's tanh form, without a gate.
#pragma once

#include "numerics/activations/trait.h"

namespace narrowmm::formats {

struct GeluTanh : Ungated<GeluTanh> {
  static constexpr const char* kName = "gelu_tanh";

  static float of(float x) { return x * normal_distribution_by_tanh(x); }
  static float slope(float x) {
    const float value = normal_distribution_by_tanh(x);
    return value + x * normal_density_by_tanh(x, value);
  }
#ifdef __CUDA_ARCH__
  static float fast_of(float x) { return x * fast_normal_distribution_by_tanh(x); }
#endif
};

}  // namespace narrowmm::formats
