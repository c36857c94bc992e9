// Every routing method, as a score, a selection and a normalisation. For a token:
//
//   key    = order_key(selection_score(rule.ranked, logit, bias)), or kMaskedKey in a dropped group
//   chosen = the top_k largest of rank(key, expert)
//   term   = score_term(rule.score, logit, the largest logit)
//   weight = routing_weight(rule, term, the sum of the terms, scale)
//
// The sum is over the chosen experts, or over all of them if rule.sums_all_experts().
#pragma once

#include "narrowmm/routing.h"
#include "numerics/routing/ranks.h"
#include "numerics/routing/scores.h"

namespace narrowmm::formats {

// Scores grow with the logit, so without a bias the logit can rank: rounding cannot make it tie.
enum class Selection : int32_t {
  kPlain,    // by the logit
  kBiased,   // by score + bias
  kGrouped,  // by score + bias, within the groups whose best two have the largest sum
  kAsGiven,  // with a bias as kGrouped; else by the logit, within the groups with the best expert
};

// What the chosen experts' scores are divided by.
enum class Normalisation : int32_t {
  kNone,
  kSum,         // their sum + 1e-20
  kClampedSum,  // their sum, or 1e-20 if that is more
};

struct MethodInfo {
  const char* name;
  Score score;
  Selection selection;
  Normalisation normalisation;
  bool one_expert = false;  // top_k must be 1

  constexpr bool takes_bias() const { return selection != Selection::kPlain; }
  constexpr bool takes_groups() const { return takes_bias() && selection != Selection::kBiased; }
};

#ifndef __CUDACC_RTC__
// A RoutingMethod is a place in this table, so new ones go at its end.
inline constexpr MethodInfo kMethods[] = {
    {"softmax", Score::kSoftmax, Selection::kAsGiven, Normalisation::kNone},
    {"renormalize", Score::kSoftmax, Selection::kAsGiven, Normalisation::kSum},
    {"deepseek_v3", Score::kSigmoid, Selection::kGrouped, Normalisation::kSum},
    {"llama4", Score::kSigmoid, Selection::kPlain, Normalisation::kNone, true},
    {"renormalize_naive", Score::kSoftmax, Selection::kAsGiven, Normalisation::kSum},
    {"topk", Score::kLogit, Selection::kPlain, Normalisation::kNone},
    {"sigmoid_renormalize", Score::kSigmoid, Selection::kAsGiven, Normalisation::kClampedSum},
    {"minimax2", Score::kSigmoid, Selection::kBiased, Normalisation::kSum},
    {"sigmoid", Score::kSigmoid, Selection::kAsGiven, Normalisation::kNone},
    {"topk_sigmoid", Score::kSigmoid, Selection::kPlain, Normalisation::kNone},
    {"sqrtsoftplus", Score::kSqrtSoftplus, Selection::kAsGiven, Normalisation::kSum},
};

inline constexpr int kMethodCount = sizeof(kMethods) / sizeof(MethodInfo);

// For a method below kMethodCount.
constexpr MethodInfo method_info(RoutingMethod method) {
  return kMethods[static_cast<int>(method)];
}
#endif

// Lost in a sum that holds the largest share's term, which is 1.
inline constexpr float kTinySum = 1e-20F;

// All that a backend needs to know of a call's method.
struct RoutingRule {
  Score ranked = Score::kLogit;  // `score`, with the bias added, or else the bare logit
  Score score = Score::kLogit;
  Normalisation normalisation = Normalisation::kNone;

  // A share that is normalised again needs no other sum: the first one cancels.
  constexpr bool sums_all_experts() const {
    return is_share(score) && normalisation == Normalisation::kNone;
  }
  // Whether the weights depend on this sum of their terms.
  constexpr bool divides_by(float sum) const {
    if (normalisation == Normalisation::kClampedSum) return sum >= kTinySum;
    return normalisation != Normalisation::kNone || is_share(score);
  }
};

#ifndef __CUDACC_RTC__
constexpr RoutingRule routing_rule(const Routing& routing) {
  const MethodInfo info = method_info(routing.method);
  const bool by_score =
      info.selection == Selection::kAsGiven ? routing.bias.data != nullptr : info.takes_bias();
  return {by_score ? info.score : Score::kLogit, info.score, info.normalisation};
}
#endif

inline float selection_score(Score ranked, float logit, const WholeRow& row, float bias) {
  return ranked == Score::kLogit ? logit : add(score_of(ranked, logit, row), bias);
}

// A group's key, from the two largest keys in it.
inline uint32_t group_key(Score ranked, uint32_t best, uint32_t second) {
  return ranked == Score::kLogit ? best : order_key(add(score_of_key(best), score_of_key(second)));
}

inline float routing_weight(const RoutingRule& rule, float term, float sum, float scale) {
  if (rule.normalisation != Normalisation::kNone || is_share(rule.score)) {
    const bool clamped = rule.normalisation == Normalisation::kClampedSum;
    term = divide(term, clamped ? at_least(sum, kTinySum) : add(sum, kTinySum));
  }
  return multiply(scale, term);
}

}  // namespace narrowmm::formats
