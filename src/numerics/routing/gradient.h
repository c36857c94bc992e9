// The gradient of a token's logits. With t for a term and g for the gradient of its weight:
//
//   not normalised   scale * t' * g
//   normalised       scale * t' / sum * (g - the sum of g * t / sum over the chosen experts)
//
// An expert that is not chosen has g = 0, and counts only if the sum is over all experts.
#pragma once

#include "numerics/addressing.h"
#include "numerics/routing/methods.h"

namespace narrowmm::formats {

struct LogitGradient {
  RoutingRule rule;
  int32_t top_k = 1;
  float scale = 1;
  Matrix logits;
  const int32_t* ids = nullptr;
  const float* gradient = nullptr;
  float* out = nullptr;
};

// Writes experts first, first + stride, ... of one token.
inline void write_logit_gradients(const LogitGradient& step, int64_t token, int first, int stride) {
  const RoutingRule& rule = step.rule;
  const auto experts = static_cast<int>(step.logits.columns);
  const char* row =
      static_cast<const char*>(step.logits.data) + token * step.logits.row_stride_bytes;
  const int32_t* ids = step.ids + token * step.top_k;
  const float* gradient = step.gradient + token * step.top_k;
  const auto logit = [&](int expert) { return load_plain(row, step.logits.format, expert); };
  const auto for_each_choice = [&](const auto& visit) {
    for (int j = 0; j < step.top_k; ++j) {
      if (ids[j] >= 0 && ids[j] < experts) visit(ids[j], gradient[j]);
    }
  };

  bool has_choices = false;
  float largest = -kLargestFloat;
  for_each_choice([&](int expert, float /*g*/) {
    has_choices = true;
    largest = at_least(largest, logit(expert));
  });
  const bool all = rule.sums_all_experts() && has_choices;
  for (int expert = 0; all && expert < experts; ++expert) {
    largest = at_least(largest, logit(expert));
  }
  const auto term = [&](int expert) { return score_term(rule.score, logit(expert), largest); };

  float sum = 0;
  float weighted = 0;
  for_each_choice([&](int expert, float g) {
    sum += all ? 0 : term(expert);
    weighted += g * term(expert);
  });
  for (int expert = 0; all && expert < experts; ++expert) sum += term(expert);
  const float inverse = routing_weight(rule, 1, sum, 1);
  const float mean = rule.divides_by(sum) ? weighted * inverse : 0;

  for (int expert = first; expert < experts; expert += stride) {
    bool counts = all;
    float own = 0;
    for_each_choice([&](int chosen, float g) {
      counts |= chosen == expert;
      own += chosen == expert ? g : 0;
    });
    const float slope = counts ? term_slope(rule.score, logit(expert), term(expert)) : 0;
    step.out[token * experts + expert] = counts ? step.scale * slope * inverse * (own - mean) : 0;
  }
}

}  // namespace narrowmm::formats
