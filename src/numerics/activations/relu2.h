// The square of ReLU, without a gate.
#pragma once

#include "numerics/activations/trait.h"

namespace narrowmm::formats {

struct Relu2 : Ungated<Relu2> {
  static constexpr const char* kName = "relu2";

  static float of(float x) { return at_least(x, 0.0F) * at_least(x, 0.0F); }
  static float slope(float x) { return 2 * at_least(x, 0.0F); }
#ifdef __CUDA_ARCH__
  static float fast_of(float x) { return fast_at_least(x, 0) * fast_at_least(x, 0); }
#endif
};

}  // namespace narrowmm::formats
