// Kimi K3's SiTU: alpha * tanh(z / alpha) * sigmoid(z) * limit * tanh(up / limit), where
// z = input_scale * gate. Without a limit, the last two factors are just `up`.
#pragma once

#include "numerics/activations/trait.h"

namespace narrowmm::formats {

struct Situ : ActivationTrait {
  static constexpr const char* kName = "situ";
  static constexpr bool kGated = true;
  static constexpr Takes kAlpha = Takes::kPositive;
  static constexpr Takes kLimit = Takes::kPositive;

  // cap * tanh(t), where t = x / cap and `logistic` is sigmoid(2t). Near 0, where 2 * logistic - 1
  // would cancel, a series of tanh(t) / t stands in. It also serves an infinite cap.
  static float capped(float x, float cap, float t, float logistic) {
    const float square = t * t;
    const float series = 1 + square * (-1.0F / 3 + square * (2.0F / 15 - square * (17.0F / 315)));
    const float near = x * series;
    const float far = cap * (2 * logistic - 1);
    return square < 0.0625F ? near : far;
  }

  static float apply(float gate, float up, const ActivationNumbers& numbers) {
    const auto cap = [](float x, float to) { return capped(x, to, x / to, sigmoid(2 * (x / to))); };
    const float z = numbers.input_scale * gate;
    return cap(up, numbers.limit) * (cap(z, numbers.alpha) * sigmoid(z));
  }

  static Slopes slopes(float gate, float up, const ActivationNumbers& numbers) {
    const float z = numbers.input_scale * gate;
    const float gating = sigmoid(z);
    const float z_logistic = sigmoid(2 * (z / numbers.alpha));
    const float up_logistic = sigmoid(2 * (up / numbers.limit));
    const float capped_z = capped(z, numbers.alpha, z / numbers.alpha, z_logistic);
    const float capped_up = capped(up, numbers.limit, up / numbers.limit, up_logistic);
    const float by_z = gating * (4 * z_logistic * (1 - z_logistic) + capped_z * (1 - gating));
    return {capped_up * by_z * numbers.input_scale,
            4 * up_logistic * (1 - up_logistic) * capped_z * gating};
  }

#ifdef __CUDA_ARCH__
  template <bool kPlain>
  static float fast(float gate, float up, const ActivationNumbers& numbers) {
    const auto cap = [](float x, float to) {
      const float t = x * fast_reciprocal(to);
      return capped(x, to, t, fast_sigmoid(2, t));
    };
    const float z = kPlain ? gate : numbers.input_scale * gate;
    return (kPlain ? up : cap(up, numbers.limit)) * (cap(z, numbers.alpha) * fast_sigmoid(1, z));
  }
#endif
};

}  // namespace narrowmm::formats
