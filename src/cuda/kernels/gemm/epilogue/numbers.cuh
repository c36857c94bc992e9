// A batch's numbers in the epilogue, which may be on the host or on the device.
#pragma once

#include "cuda/kernels/gemm/epilogue/math.cuh"
#include "cuda/kernels/gemm/traits.cuh"
#include "numerics/addressing.h"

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

  ActivationNumbers activation() const {
    const BatchNumbers& numbers = *this;
    return {numbers[kAlpha], numbers[kBeta], numbers[kLimit], numbers[kActivationScale]};
  }

 private:
  const GemmParams& params_;
  float own_ = 0;
};

// Where the result is linear in a sum, that sum takes the output scale.
template <class G>
constexpr bool takes_output_scale(bool is_up) {
  return G::kKind.activation == ActivationKind::kNone ||
         (G::kGated && G::kKind.plain_activation && is_up);
}

// From scaled sums to a result. Only a gated activation reads `up`.
template <class G>
float activated(float value, float up, const ActivationNumbers& numbers, float output_scale) {
  constexpr ActivationKind kKind = G::kKind.activation;
  constexpr bool kPlain = G::kKind.plain_activation;
  if constexpr (G::kGated) {
    return activate_gated<kKind, kPlain>(value, up, numbers) * (kPlain ? 1 : output_scale);
  } else if constexpr (kKind != ActivationKind::kNone) {
    return activate<kKind>(value, numbers) * output_scale;
  } else {
    return value;
  }
}

}  // namespace narrowmm
