// GELU, without a gate.
#pragma once

#include "numerics/activations/trait.h"

namespace narrowmm::formats {

struct Gelu : Ungated<Gelu> {
  static constexpr const char* kName = "gelu";

  static float of(float x) { return x * normal_distribution(x); }
  static float slope(float x) { return normal_distribution(x) + x * normal_density(x); }
#ifdef __CUDA_ARCH__
  static float fast_of(float x) { return x * fast_normal_distribution(x); }
#endif
};

}  // namespace narrowmm::formats
