// Step's and Ling's SwiGLU, which clamps after the SiLU:
// min(silu(z), input_scale * limit) * clamp(up, -limit, limit), where z = input_scale * gate.
#pragma once

#include "numerics/activations/trait.h"

namespace narrowmm::formats {

struct SwigluStep : ActivationTrait {
  static constexpr const char* kName = "swiglu_step";
  static constexpr bool kGated = true;
  static constexpr Takes kLimit = Takes::kPositive;

  static float apply(float gate, float up, const ActivationNumbers& numbers) {
    const float scale = numbers.input_scale;
    const float gated = at_most(gate * sigmoid(scale * gate), numbers.limit);
    return within(up, numbers.limit) * (scale * gated);
  }

  static Slopes slopes(float gate, float up, const ActivationNumbers& numbers) {
    const float scale = numbers.input_scale;
    const float gating = sigmoid(scale * gate);
    const float by_gate = scale * gating * (1 + scale * gate * (1 - gating));
    return {gate * gating > numbers.limit ? 0 : within(up, numbers.limit) * by_gate,
            is_beyond(up, numbers.limit) ? 0 : scale * at_most(gate * gating, numbers.limit)};
  }

#ifdef __CUDA_ARCH__
  template <bool kPlain>
  static float fast(float gate, float up, const ActivationNumbers& numbers) {
    if (kPlain) return up * (gate * fast_sigmoid(1, gate));
    const float scale = numbers.input_scale;
    const float gated = fast_at_most(gate * fast_sigmoid(scale, gate), numbers.limit);
    return fast_within(up, numbers.limit) * (scale * gated);
  }
#endif
};

}  // namespace narrowmm::formats
