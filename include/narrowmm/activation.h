// The function between a layer's two GEMMs. This header also compiles as device code.
#pragma once

#include "narrowmm/matrix.h"

namespace narrowmm {

// activation_kind() gives these and the others.
enum class ActivationKind : int32_t {
  kNone,
  kSwiglu,
  kGeglu,
  kGegluTanh,
  kGelu,
  kGeluTanh,
  kRelu2,
};

// The kind with a name of the manual's, such as "swiglu". Throws std::invalid_argument for others.
ActivationKind activation_kind(const char* name);

bool is_gated(ActivationKind kind);

inline constexpr float kNoLimit = 3.402823466e38F;

// swiglu, geglu and geglu_tanh are (clamp(up, -limit, limit) + beta) * z * F(alpha * z), where
// z = input_scale * min(gate, limit) and F is the sigmoid or the normal distribution function.
// An ungated kind is f(input_scale * up). A kind refuses the constants that it does not read.
// With input_scale at 1, biases, beta and limit are in real units. NaN passes through the clamps.
struct Activation {
  ActivationKind kind = ActivationKind::kNone;
  PerBatch alpha{1};
  PerBatch beta{0};
  PerBatch limit{kNoLimit};
  PerBatch input_scale{1};
};

}  // namespace narrowmm
