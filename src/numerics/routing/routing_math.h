// How routing ranks and weighs experts. Ranks have the same bits on every backend, so ids agree.
//
//   key    = order_key(selection_score(method, logit, bias)), or kMaskedKey in a dropped group
//   chosen = the top_k largest of rank(key, expert)
//   term   = weight_term(method, logit, the best expert's logit)
//   weight = routing_weight(method, term, the sum of the terms, scale)
//
// The sum is over the chosen experts, or over all of them if sums_all_experts().
#pragma once

#include "narrowmm/routing.h"
#include "numerics/arithmetic.h"

namespace narrowmm::formats {

inline constexpr uint32_t kMaskedKey = 0;
inline constexpr uint32_t kNanKey = 1;

// Orders like the score, with -0 equal to 0 and NaN below -Inf.
inline uint32_t order_key(float score) {
  if (is_nan(score)) return kNanKey;
  return score < 0 ? ~to_bits(score) : to_bits(score) | kSignBit;
}

inline float score_of_key(uint32_t key) {
  if (key <= kNanKey) return from_bits(kNanBits);
  return from_bits((key & kSignBit) != 0 ? key & ~kSignBit : ~key);
}

// Distinct for each index and never 0. Of equal keys, the lower index has the larger rank.
constexpr uint64_t rank(uint32_t key, int32_t index) {
  return static_cast<uint64_t>(key) << 32 | ~static_cast<uint32_t>(index);
}
constexpr int32_t index_of_rank(uint64_t rank) {
  return static_cast<int32_t>(~static_cast<uint32_t>(rank));
}

// Whether the method reads Routing::bias and Routing::scale.
constexpr bool uses_bias(RoutingMethod method) {
  return method == RoutingMethod::kDeepSeekV3 || method == RoutingMethod::kMiniMax2;
}
constexpr bool uses_groups(RoutingMethod method, int32_t groups) {
  return method == RoutingMethod::kDeepSeekV3 && groups > 1;
}
constexpr bool uses_softmax(RoutingMethod method) {
  return method == RoutingMethod::kSoftmax || method == RoutingMethod::kRenormalize ||
         method == RoutingMethod::kRenormalizeNaive;
}
constexpr bool sums_all_experts(RoutingMethod method) { return method == RoutingMethod::kSoftmax; }

// A score that grows with the logit is ranked by the logit, which rounding cannot make tie.
inline float selection_score(RoutingMethod method, float logit, float bias) {
  return uses_bias(method) ? add(sigmoid(logit), bias) : logit;
}

// A group's key, from the two largest keys in it. A group of one expert has no second.
inline uint32_t group_key(uint32_t best, uint32_t second, int32_t group_size) {
  return group_size == 1 ? best : order_key(add(score_of_key(best), score_of_key(second)));
}

inline float weight_term(RoutingMethod method, float logit, float best_logit) {
  if (uses_softmax(method)) return exponential(logit - best_logit);
  return method == RoutingMethod::kTopK ? logit : sigmoid(logit);
}

inline float routing_weight(RoutingMethod method, float term, float sum, float scale) {
  if (uses_softmax(method)) return divide(term, sum);
  if (uses_bias(method)) return multiply(scale, divide(term, add(sum, 1e-20F)));
  if (method == RoutingMethod::kSigmoidRenormalize) return divide(term, at_least(sum, 1e-20F));
  return term;
}

}  // namespace narrowmm::formats
