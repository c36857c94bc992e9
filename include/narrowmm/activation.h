// The function between a layer's two GEMMs. This header also compiles as device code.
#pragma once

#include "narrowmm/matrix.h"

namespace narrowmm {

enum class ActivationKind : int32_t {
  kNone,
  kSwiglu,
  kGeglu,
  kGegluTanh,
  kGelu,
  kGeluTanh,
  kRelu2,
};

constexpr bool is_gated(ActivationKind kind) {
  return kind == ActivationKind::kSwiglu || kind == ActivationKind::kGeglu ||
         kind == ActivationKind::kGegluTanh;
}

inline constexpr float kNoLimit = 3.402823466e38F;

// Gated:   (clamp(up, -limit, limit) + beta) * z * F(alpha * z), z = input_scale * min(gate,
// limit),
//          where F is the sigmoid or the normal distribution function.
// Ungated: f(input_scale * up).
// With input_scale at 1, biases, beta and limit are in real units. NaN passes through the clamps.
struct Activation {
  ActivationKind kind = ActivationKind::kNone;
  PerBatch alpha{1};
  PerBatch beta{0};
  PerBatch limit{kNoLimit};
  PerBatch input_scale{1};
};

}  // namespace narrowmm
