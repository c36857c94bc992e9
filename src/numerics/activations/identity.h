// No activation: a plain GEMM.
#pragma once

#include "numerics/activations/trait.h"

namespace narrowmm::formats {

struct Identity : Ungated<Identity> {
  static constexpr const char* kName = "none";
  static constexpr bool kIdentity = true;

  static float of(float x) { return x; }
  static float slope(float /*x*/) { return 1; }
#ifdef __CUDA_ARCH__
  static float fast_of(float x) { return x; }
#endif
};

}  // namespace narrowmm::formats
