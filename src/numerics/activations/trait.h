// What every activation provides. To add one, write its file and add it to activation_list.h.
//
//   kName                               as users spell it
//   apply(gate, up, numbers)            the definition, in FP32; only a gated one reads `gate`
//   fast<kPlain>(gate, up, numbers)     the same on a device, without a branch
//   slopes(gate, up, numbers)           the derivatives of apply(); a clamp has 1 at its bound
//
// kPlain promises that beta, limit and input_scale have their defaults. A gated activation must
// then be linear in `up`, because kernels move the output's scale there. NaN passes through.
#pragma once

#include "narrowmm/activation.h"
#include "numerics/activations/functions.h"
#include "numerics/addressing.h"

namespace narrowmm::formats {

// An Activation's numbers for one batch.
struct ActivationNumbers {
  float alpha = 1;
  float beta = 0;
  float limit = kNoLimit;
  float input_scale = 1;
};

struct Slopes {
  float gate = 0;
  float up = 0;
};

// kNoLimit is finite, and a clamp to it would turn Inf into an ordinary number.
inline float limit_or_infinity(float limit) {
  return limit == kNoLimit ? from_bits(kInfinityBits) : limit;
}

inline ActivationNumbers read_activation(const Activation& activation, int64_t batch) {
  return {read_per_batch(activation.alpha, batch), read_per_batch(activation.beta, batch),
          limit_or_infinity(read_per_batch(activation.limit, batch)),
          read_per_batch(activation.input_scale, batch)};
}

// The values that an activation takes for one of its constants.
enum class Takes { kNothing, kAnyNumber, kPositive };

// The base of every activation, with defaults that an activation hides as it needs.
struct ActivationTrait {
  static constexpr bool kGated = false;
  static constexpr bool kIdentity = false;  // kernels then fold input_scale into the output's scale
  static constexpr Takes kAlpha = Takes::kNothing;
  static constexpr Takes kBeta = Takes::kNothing;
  static constexpr Takes kLimit = Takes::kNothing;
};

// (clamp(up, -limit, limit) + beta) * z * F(alpha * z), where z = input_scale * min(gate, limit).
// Unit::gating(x) is F(x), and Unit::fast_gating(alpha, z) is F(alpha * z).
// Unit::gating_slope(x, F(x)) is F'(x).
template <class Unit>
struct GatedLinearUnit : ActivationTrait {
  static constexpr bool kGated = true;
  static constexpr Takes kAlpha = Takes::kAnyNumber;
  static constexpr Takes kBeta = Takes::kAnyNumber;
  static constexpr Takes kLimit = Takes::kPositive;

  static float apply(float gate, float up, const ActivationNumbers& numbers) {
    const float z = numbers.input_scale * at_most(gate, numbers.limit);
    const float linear = within(up, numbers.limit) + numbers.beta;
    return linear * (z * Unit::gating(numbers.alpha * z));
  }

  static Slopes slopes(float gate, float up, const ActivationNumbers& numbers) {
    const float z = numbers.input_scale * at_most(gate, numbers.limit);
    const float linear = within(up, numbers.limit) + numbers.beta;
    const float x = numbers.alpha * z;
    const float gating = Unit::gating(x);
    const float by_z = linear * (gating + x * Unit::gating_slope(x, gating));
    return {gate > numbers.limit ? 0 : by_z * numbers.input_scale,
            is_beyond(up, numbers.limit) ? 0 : z * gating};
  }

#ifdef __CUDA_ARCH__
  template <bool kPlain>
  static float fast(float gate, float up, const ActivationNumbers& numbers) {
    const float z = kPlain ? gate : numbers.input_scale * fast_at_most(gate, numbers.limit);
    const float linear = kPlain ? up : fast_within(up, numbers.limit) + numbers.beta;
    return linear * (z * Unit::fast_gating(numbers.alpha, z));
  }
#endif
};

// Unit::of(input_scale * up), or Unit::fast_of() on a device. Unit::slope() is its derivative.
template <class Unit>
struct Ungated : ActivationTrait {
  static float apply(float /*gate*/, float up, const ActivationNumbers& numbers) {
    return Unit::of(numbers.input_scale * up);
  }

  static Slopes slopes(float /*gate*/, float up, const ActivationNumbers& numbers) {
    return {0, numbers.input_scale * Unit::slope(numbers.input_scale * up)};
  }

#ifdef __CUDA_ARCH__
  template <bool kPlain>
  static float fast(float /*gate*/, float up, const ActivationNumbers& numbers) {
    return Unit::fast_of(numbers.input_scale * up);
  }
#endif
};

}  // namespace narrowmm::formats
