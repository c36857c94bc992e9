// The scores of numerics/routing/scores.h with the same bits, by shorter chains of instructions.
#pragma once

#include "cuda/kernels/common/collectives.cuh"
#include "cuda/kernels/common/float_access.cuh"
#include "cuda/kernels/route/dispatch_params.h"
#include "numerics/routing/methods.h"

namespace narrowmm::stages {

using formats::Score;

inline __noinline__ float term_out_of_line(Score score, float logit, float largest) {
  return formats::score_term(score, logit, largest);
}

inline __noinline__ float sigmoid_out_of_line(float logit) { return formats::sigmoid(logit); }

// formats::exponential() for magnitudes below 80, without its clamps and slow conversions.
inline float exponential_in_range(float x) {
  constexpr float kRounder = 0x1.8p23f;  // a sum with this has the nearest integer in its low bits
  const float rounded = formats::add(formats::multiply(x, formats::kLog2E), kRounder);
  const float mantissa = formats::exponential_mantissa(x, formats::add(rounded, -kRounder));
  return formats::from_bits(formats::to_bits(mantissa) + (formats::to_bits(rounded) << 23));
}

// formats::score_term() in every lane.
inline float quick_term(Score score, float logit, float largest) {
  const bool softmax = score == Score::kSoftmax;
  const float exponent = softmax ? logit - largest : -logit;
  const float power = exponential_in_range(exponent);
  const float term = softmax ? power : reciprocal_in_range(formats::add(1.0f, power));
  const bool quick = (softmax || score == Score::kSigmoid) && fabsf(exponent) < 80.0f;
  if (score == Score::kLogit) return logit;
  return __any_sync(kAllLanes, !quick) ? term_out_of_line(score, logit, largest) : term;
}

// formats::score_of() on each value. Sigmoids have one branch for them all.
template <Score kScore, int kCount>
void apply_score(float (&values)[kCount], const formats::WholeRow& row) {
  if constexpr (kScore == Score::kSigmoid) {
    bool in_range = true;
#pragma unroll
    for (const float value : values) in_range &= fabsf(value) < 80.0f;
    if (in_range) {
#pragma unroll
      for (float& value : values) {
        value = reciprocal_in_range(formats::add(1.0f, exponential_in_range(-value)));
      }
    } else {
#pragma unroll
      for (float& value : values) value = sigmoid_out_of_line(value);
    }
  } else {
#pragma unroll
    for (float& value : values) value = formats::score_of(kScore, value, row);
  }
}

// Calls visit(logit) for this lane's part of a token's logits.
template <class Visit>
void for_each_logit(const SlotSource& source, const void* logits, Visit visit) {
#pragma unroll 1
  for (int expert = lane_index(); expert < source.placement.num_experts; expert += kWarpLanes) {
    visit(formats::load_plain(logits, source.logit_format, expert));
  }
}

inline float largest_logit(const SlotSource& source, const void* logits) {
  uint32_t key = formats::kMaskedKey;
  for_each_logit(source, logits,
                 [&](float logit) { key = at_least(key, formats::order_key(logit)); });
  return formats::score_of_key(__reduce_max_sync(kAllLanes, key));
}

// The whole warp must ask.
template <Score kScore>
formats::WholeRow whole_row(const SlotSource& source, const void* logits) {
  formats::WholeRow row;
  if constexpr (formats::is_share(kScore)) {
    row.largest = largest_logit(source, logits);
    for_each_logit(source, logits, [&](float logit) {
      row.units += formats::units_of(formats::score_term(kScore, logit, row.largest));
    });
#pragma unroll
    for (int distance = 1; distance < kWarpLanes; distance *= 2) {
      row.units += __shfl_xor_sync(kAllLanes, row.units, distance);
    }
  }
  return row;
}

// The weight of the expert `id` that Router::choose() gave this lane.
template <class Router>
float weigh(const SlotSource& source, const void* logits, int id) {
  formats::RoutingRule rule = source.rule;
  if constexpr (Router::kRanked != Score::kLogit) rule.score = Router::kRanked;
  const float logit = formats::load_plain(logits, source.logit_format, id);
  // Only a bias can keep the largest logit from the first place.
  const float largest = formats::is_share(Router::kRanked) ? largest_logit(source, logits)
                                                           : __shfl_sync(kAllLanes, logit, 0);
  const float term = quick_term(rule.score, logit, largest);
  float sum = lane_index() < source.routing.top_k ? term : 0;
  int terms = source.routing.top_k;
  if (rule.sums_all_experts()) {
    sum = 0;
    terms = kWarpLanes;
    for_each_logit(source, logits, [&](float other) {
      sum = formats::add(sum, formats::score_term(rule.score, other, largest));
    });
  }
#pragma unroll
  for (int distance = 1; distance < kWarpLanes; distance *= 2) {
    if (distance == 8 && terms <= 8) break;
    sum = formats::add(sum, __shfl_xor_sync(kAllLanes, sum, distance));
  }
  // Idle lanes must not send the warp down the division's slow path.
  if (lane_index() >= source.routing.top_k) sum = 1;
  return formats::routing_weight(rule, term, sum, source.routing.scale);
}

}  // namespace narrowmm::stages
