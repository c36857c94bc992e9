// What a routing method makes of a logit. Each score has the same bits on every backend.
#pragma once

#include "numerics/arithmetic.h"

namespace narrowmm::formats {

enum class Score : int32_t { kLogit, kSoftmax, kSigmoid, kSqrtSoftplus };

// sqrt(log(1 + e^x)). The logarithm is max(x, 0) + 2 atanh(s), where s = t / (2 + t) for t = e^-|x|
// is at most 1/3, so that a short series gives it.
inline float sqrt_softplus(float x) {
  const float t = exponential(-from_bits(magnitude_bits(x)));
  const float s = divide(t, add(2.0F, t));
  const float square = multiply(s, s);
  float series = 2.0F / 13;
#pragma unroll
  for (int odd = 11; odd > 0; odd -= 2) {
    series = multiply_add(series, square, 2.0F / static_cast<float>(odd));
  }
  const float softplus = multiply_add(s, series, at_least(x, 0.0F));
#ifdef __CUDA_ARCH__
  return __fsqrt_rn(softplus);
#else
  return __builtin_sqrtf(softplus);
#endif
}

// Whether the score is its term's share of the sum over all experts. Otherwise it is the term.
constexpr bool is_share(Score score) { return score == Score::kSoftmax; }

// Only a share reads the token's `largest` logit, which keeps its terms within [0, 1].
inline float score_term(Score score, float logit, float largest) {
  switch (score) {
    case Score::kLogit:
      return logit;
    case Score::kSoftmax:
      return exponential(logit - largest);
    case Score::kSigmoid:
      return sigmoid(logit);
    case Score::kSqrtSoftplus:
      return sqrt_softplus(logit);
  }
  __builtin_unreachable();
}

// The derivative of score_term(), which is `term`, by the logit.
inline float term_slope(Score score, float logit, float term) {
  switch (score) {
    case Score::kLogit:
      return 1;
    case Score::kSoftmax:
      return term;
    case Score::kSigmoid:
      return term * sigmoid(-logit);
    case Score::kSqrtSoftplus:
      return term == 0 ? 0 : sigmoid(logit) / (2 * term);
  }
  __builtin_unreachable();
}

// Shares that decide a choice are summed as integers, whose sum does not depend on the order.
inline constexpr float kUnitsInOne = 0x1p40F;
inline uint64_t units_of(float term) {
  return is_nan(term) ? 0 : static_cast<uint64_t>(multiply(term, kUnitsInOne));
}

// What a share needs to know of all a token's logits.
struct WholeRow {
  float largest = 0;
  uint64_t units = 0;  // of all terms
};

inline float score_of(Score score, float logit, const WholeRow& row) {
  const float term = score_term(score, logit, row.largest);
  if (!is_share(score)) return term;
  return divide(term, multiply(static_cast<float>(row.units), 1 / kUnitsInOne));
}

}  // namespace narrowmm::formats
