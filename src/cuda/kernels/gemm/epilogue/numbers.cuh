// A batch's numbers in the epilogue, which may be on the host or on the device.
#pragma once

#include "cuda/kernels/gemm/traits.cuh"
#include "numerics/activations/activation_list.h"

namespace narrowmm {

// Each lane starts to load one before the main loop.
class BatchNumbers {
 public:
  BatchNumbers(const GemmParams& params, int batch) : params_(params) {
    if (params.numbers_on_device) {
      own_ =
          formats::read_per_batch(params.numbers[min(Thread().lane, kEpilogueNumbers - 1U)], batch);
    }
  }

  // The whole warp must ask.
  float operator[](EpilogueNumber index) const {
    const float loaded = __shfl_sync(~0U, own_, index);
    return params_.numbers_on_device ? loaded : params_.numbers[index].value;
  }

  formats::ActivationNumbers activation() const {
    const BatchNumbers& numbers = *this;
    return {numbers[kAlpha], numbers[kBeta], formats::limit_or_infinity(numbers[kLimit]),
            numbers[kActivationScale]};
  }

 private:
  const GemmParams& params_;
  float own_ = 0;
};

// Where the result is linear in a sum, that sum takes the output scale.
template <class G>
constexpr bool takes_output_scale(bool is_up) {
  return formats::ActivationOf<G::kKind.activation>::kIdentity ||
         (G::kGated && G::kKind.plain_activation && is_up);
}

// From scaled sums to a result. Only a gated activation reads `up`.
template <class G>
float activated(float value, float up, const formats::ActivationNumbers& numbers,
                float output_scale) {
  constexpr ActivationKind kKind = G::kKind.activation;
  constexpr bool kPlain = G::kKind.plain_activation;
  if constexpr (G::kGated) {
    return formats::fast_activation<kKind, kPlain>(value, up, numbers) *
           (kPlain ? 1 : output_scale);
  } else if constexpr (!formats::ActivationOf<kKind>::kIdentity) {
    return formats::fast_activation<kKind>(0, value, numbers) * output_scale;
  } else {
    return value;
  }
}

}  // namespace narrowmm
