// The slots of route/slots.cuh with the same ids, but sooner, for no load starts until then.
//
// All that routing reads is brought at once to where the rings will be, since a trip to L2 is slow,
// and in the second kernel queues behind the first one's weights:
//
//   [ a key for each logit | the logits, in FP32 | the tokens' padding | the expert map ]
#pragma once

#include "cuda/kernels/decode/block.cuh"
#include "cuda/kernels/ptx/memory.cuh"
#include "cuda/kernels/route/slots.cuh"

namespace narrowmm::stages::decode {

// Lane j gets the j-th best expert. A key's last bits make way for its expert's id, so that a round
// is one reduction. That is exact unless two of the best agree in all their other bits.
template <class Router, int kValues, int kGroupLanes>
class TaggedChoice {
 public:
  static int choose(const SlotSource& source, const uint32_t* keys, bool has_spare_bits) {
    const int group = lane_index() / kGroupLanes;
    const int first = group * source.group_size + lane_index() % kGroupLanes;
    int end = group < source.routing.groups ? (group + 1) * source.group_size : 0;
    uint32_t queue[kValues];
    TopTwo top;
#pragma unroll
    for (int i = 0; i < kValues; ++i) {
      const int id = first + i * kGroupLanes;
      const uint32_t key = id < end ? keys[id] : formats::kMaskedKey;
      top.add(key);
      queue[i] = id < end ? (key | kTag) - id : 0;
    }
    sort_descending(queue);
    if constexpr (kGroupLanes < kWarpLanes) {
      if (!Router::keeps_group(source, top)) queue[0] = end = 0;
    }

    uint32_t chosen = ~0U;
    uint32_t last = 0;
    uint32_t closest = ~0U;
#pragma unroll 1
    for (int round = 0; round <= source.routing.top_k; ++round) {
      const uint32_t best = __reduce_max_sync(kAllLanes, queue[0]);
      const bool taken = queue[0] == best;
#pragma unroll
      for (int i = 0; i < kValues; ++i) {
        if (taken) queue[i] = i + 1 < kValues ? queue[(i + 1) % kValues] : 0;
      }
      if (lane_index() == round) chosen = best;
      closest = at_most(closest, best ^ last);
      last = best;
    }
    if (closest <= kTag && !has_spare_bits) return choose_exactly(source, keys, first, end);
    return lane_index() < source.routing.top_k ? ~chosen & kTag : 0;
  }

 private:
  static constexpr uint32_t kTag = kValues <= 4    ? 127
                                   : kValues <= 8  ? 255
                                   : kValues <= 16 ? 511
                                                   : 1023;

  static int choose_exactly(const SlotSource& source, const uint32_t* keys, int first, int end) {
    using Ranks = StreamingRouter<static_cast<int>(Router::kRanked)>;
    uint64_t last = ~uint64_t{0};
    int chosen = 0;
#pragma unroll 1
    for (int round = 0; round < source.routing.top_k; ++round) {
      uint64_t best = 0;
#pragma unroll 4
      for (int id = first; id < end; id += kGroupLanes) {
        Ranks::keep_best_below(best, formats::rank(keys[id], id), last);
      }
      last = Ranks::warp_best(best);
      if (lane_index() == round) chosen = formats::index_of_rank(last);
    }
    return chosen;
  }
};

// Without kWeighs, a routed slot's weight may be anything.
// The whole block calls prepare(), which gives the source for for_each().
template <class Slots, bool kWeighs>
struct QuickSlots : Slots {
  static SlotSource prepare(const Params& params) { return params.source; }
};

template <int kValues, int kGroupLanes, bool kFull, int kRanked, bool kWeighs>
class QuickSlots<RoutedSlots<RegisterRouter<kValues, kGroupLanes, kFull, kRanked>>, kWeighs> {
 public:
  static SlotSource prepare(const Params& params) {
    SlotSource source = params.source;
    const int count = source.tokens * params.experts.value;
    auto* const padding = shared_at<uint8_t>(8 * count);
    const bool copies_padding = source.padding && threadIdx.x < source.tokens;
    const uint8_t padded = copies_padding ? source.padding[threadIdx.x] : 0;
    const int map_offset = 8 * count + kMostTokens;
#pragma unroll 1
    for (int id = threadIdx.x; source.placement.expert_map && id < params.experts.value;
         id += blockDim.x) {
      ptx::copy_async<4>(shared_address(map_offset + 4 * id), source.placement.expert_map + id, 4);
    }
    load_logits(params, count);
    if constexpr (Router::kBiased && !kNeedsWholeRow) {
#pragma unroll 1
      for (int index = threadIdx.x; index < count; index += blockDim.x) make_key(count, index, {});
    }
    if (copies_padding) padding[threadIdx.x] = padded;
    ptx::wait_for_copies();
    __syncthreads();
    if (source.padding) source.padding = padding;
    if (source.placement.expert_map) source.placement.expert_map = shared_at<int32_t>(map_offset);
    return source;
  }

  // There is a warp for each token.
  template <class Emit>
  static void for_each(const SlotSource& source, int begin, int end, Emit emit) {
    const int token = begin + uniform_warp();
    if (token >= end) return;
    const int experts = source.placement.num_experts;
    const int count = source.tokens * experts;
    const int first = token * experts;
    SlotSource widened = source;
    widened.logit_format = Format::kFp32;
    if constexpr (kNeedsWholeRow) {
      const formats::WholeRow row = whole_row<Router::kRanked>(widened, logits(count) + first);
#pragma unroll 1
      for (int id = lane_index(); id < experts; id += kWarpLanes) make_key(count, first + id, row);
      __syncwarp();
    }
    const int id = TaggedChoice<Router, kValues, kGroupLanes>::choose(
        source, keys() + first, !Router::kBiased && source.logit_format != Format::kFp32);
    const float weight = kWeighs ? weigh<Router>(widened, logits(count) + first, id) : 0;
    if (lane_index() < source.routing.top_k) {
      emit(token * source.slots_per_token() + lane_index(), id, weight);
    }
  }

 private:
  using Router = RegisterRouter<kValues, kGroupLanes, kFull, kRanked>;
  static constexpr bool kNeedsWholeRow = formats::is_share(Router::kRanked);
  static constexpr int kAtOnce = 4;

  static uint32_t* keys() { return shared_at<uint32_t>(0); }
  static float* logits(int count) { return shared_at<float>(0) + count; }

  // Until make_key(), a biased key's place holds the bias.
  static void load_logits(const Params& params, int count) {
    const SlotSource& source = params.source;
    const Vector& bias = source.routing.bias;
#pragma unroll 1
    for (int first = threadIdx.x; first < count; first += kAtOnce * blockDim.x) {
      uint32_t stored[kAtOnce] = {};
      uint32_t biases[kAtOnce] = {};
#pragma unroll
      for (int i = 0; i < kAtOnce; ++i) {
        const int index = first + i * blockDim.x;
        if (index >= count) break;
        const int token = params.experts.divide(index);
        const int expert = index - token * params.experts.value;
        const char* row =
            static_cast<const char*>(source.logits) + token * source.logit_stride_bytes;
        stored[i] = load_bits(source.logit_format, row, expert);
        if (Router::kBiased && bias.data) biases[i] = load_bits(bias.format, bias.data, expert);
      }
#pragma unroll
      for (int i = 0; i < kAtOnce; ++i) {
        const int index = first + i * blockDim.x;
        if (index >= count) break;
        const float logit = widen(source.logit_format, stored[i]);
        if (kWeighs || Router::kBiased) logits(count)[index] = logit;
        keys()[index] = Router::kBiased ? formats::to_bits(widen(bias.format, biases[i]))
                                        : key_without_branch(logit);
      }
    }
  }

  static void make_key(int count, int index, const formats::WholeRow& row) {
    float score[] = {logits(count)[index]};
    apply_score<Router::kRanked>(score, row);
    keys()[index] = key_without_branch(formats::add(score[0], formats::from_bits(keys()[index])));
  }
};

}  // namespace narrowmm::stages::decode
