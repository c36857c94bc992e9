// The slots of route/slots.cuh with the same ids, but sooner, for no load starts until then.
#pragma once

#include "cuda/kernels/decode/block.cuh"
#include "cuda/kernels/decode/params.h"
#include "cuda/kernels/route/slots.cuh"

namespace narrowmm::stages::decode {

inline const void* logits_of(const SlotSource& source, int token) {
  return static_cast<const char*>(source.logits) + token * source.logit_stride_bytes;
}

// The whole block calls prepare(), and then a warp calls choose() for each token.
template <class Router>
struct Chooser {
  static void prepare(const Params& /*params*/) {}
  static int choose(const SlotSource& source, int token) {
    return Router::choose(source, logits_of(source, token));
  }
};

// Scores that a bias is added to take a warp longer than the choice among them. So all threads
// share that work, and leave the keys where the rings will be.
template <int kValues, int kGroupLanes, bool kFull, int kRanked>
requires(static_cast<Score>(kRanked) != Score::kLogit &&
         !formats::is_share(static_cast<Score>(
             kRanked))) struct Chooser<RegisterRouter<kValues, kGroupLanes, kFull, kRanked>> {
  using Router = RegisterRouter<kValues, kGroupLanes, kFull, kRanked>;
  static constexpr int kAtOnce = 4;

  static void prepare(const Params& params) {
    const SlotSource& source = params.source;
    const Vector& bias = source.routing.bias;
    const int count = source.tokens * params.experts.value;
#pragma unroll 1
    for (int first = threadIdx.x; first < count; first += kAtOnce * blockDim.x) {
      uint32_t logits[kAtOnce] = {};
      uint32_t biases[kAtOnce] = {};
#pragma unroll
      for (int i = 0; i < kAtOnce; ++i) {
        const int index = first + i * blockDim.x;
        if (index >= count) break;
        const int token = params.experts.divide(index);
        const int expert = index - token * params.experts.value;
        logits[i] = load_bits(source.logit_format, logits_of(source, token), expert);
        if (bias.data) biases[i] = load_bits(bias.format, bias.data, expert);
      }
#pragma unroll
      for (int i = 0; i < kAtOnce; ++i) {
        const int index = first + i * blockDim.x;
        if (index >= count) break;
        float score[] = {widen(source.logit_format, logits[i])};
        apply_score<Router::kRanked>(score, {});
        shared_at<uint32_t>(0)[index] =
            key_without_branch(formats::add(score[0], widen(bias.format, biases[i])));
      }
    }
    __syncthreads();
  }

  static int choose(const SlotSource& source, int token) {
    const int group = lane_index() / kGroupLanes;
    const int offset = lane_index() % kGroupLanes * source.lane_experts;
    const int first = kFull ? lane_index() * kValues : group * source.group_size + offset;
    const int count = kFull ? kValues
                      : group < source.routing.groups
                          ? at_most(source.group_size - offset, source.lane_experts)
                          : 0;
    const int experts = kFull ? kValues * kWarpLanes : source.placement.num_experts;
    const uint32_t* own = shared_at<uint32_t>(0) + token * experts + first;
    uint32_t keys[kValues];
    uint32_t queue[kValues];
#pragma unroll
    for (int i = 0; i < kValues; ++i) queue[i] = keys[i] = i < count ? own[i] : 0;
    sort_descending(queue);
    if constexpr (kGroupLanes < kWarpLanes) {
      const TopTwo top{queue[0], kValues > 1 ? queue[1 % kValues] : 0};
      if (!Router::keeps_group(source, top)) queue[0] = 0;
    }
    return Router::select(keys, queue, first, source.routing.top_k);
  }
};

// Without kWeighs, a routed slot's weight may be anything.
template <class Slots, bool kWeighs>
struct QuickSlots : Slots {
  static void prepare(const Params& /*params*/) {}
};

template <class Router, bool kWeighs>
struct QuickSlots<RoutedSlots<Router>, kWeighs> : Chooser<Router> {
  template <class Emit>
  static void for_each(const SlotSource& source, int begin, int end, Emit emit) {
#pragma unroll 1
    for (int token = begin + uniform_warp(); token < end; token += block_warps()) {
      const int id = Chooser<Router>::choose(source, token);
      const float weight = kWeighs ? weigh<Router>(source, logits_of(source, token), id) : 0;
      if (lane_index() < source.routing.top_k) {
        emit(token * source.slots_per_token() + lane_index(), id, weight);
      }
    }
  }
};

}  // namespace narrowmm::stages::decode
