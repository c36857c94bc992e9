// Chooses one token's experts with a warp, in the order that numerics/routing/methods.h defines.
// In both routers, choose() gives lane j the j-th best expert, and lanes from top_k on expert 0.
// kRankedNumber is the number of the rule's `ranked` score.
#pragma once

#include "cuda/kernels/route/lane_values.cuh"
#include "cuda/kernels/route/scores.cuh"

namespace narrowmm::stages {

struct TopTwo {
  uint32_t best = 0;
  uint32_t second = 0;

  void add(uint32_t key) {
    second = at_least(second, at_most(best, key));
    best = at_least(best, key);
  }
};

// Batcher's odd-even merge sort, largest first, unrolled into compare-and-swap steps.
template <int kCount, int kRun = 1, int kGap = 1>
void sort_descending(uint32_t (&keys)[kCount]) {
  if constexpr (kRun < kCount) {
#pragma unroll
    for (int i = kGap % kRun; i + kGap < kCount; ++i) {
      if ((i - kGap % kRun) / kGap % 2 != 0 || i / (2 * kRun) != (i + kGap) / (2 * kRun)) continue;
      const uint32_t low = at_most(keys[i], keys[i + kGap]);
      keys[i] = at_least(keys[i], keys[i + kGap]);
      keys[i + kGap] = low;
    }
    sort_descending<kCount, (kGap == 1 ? 2 * kRun : kRun), (kGap == 1 ? 2 * kRun : kGap / 2)>(keys);
  }
}

// formats::order_key() in a form that compiles without a branch, so that a lane's values overlap.
inline uint32_t key_without_branch(float score) {
  const uint32_t bits = formats::to_bits(formats::add(score, 0.0f));
  const uint32_t flipped = static_cast<uint32_t>(static_cast<int32_t>(bits) >> 31);
  return score != score ? formats::kNanKey : bits ^ (flipped | formats::kSignBit);
}

// Each lane holds up to kValues neighbouring experts (exactly that many, aligned for vector loads,
// if kFull), and each group has kGroupLanes lanes of its own. So of two equal keys, the lower lane
// has the lower id. Unused places hold key 0. The kept groups must have top_k experts between them.
template <int kValues, int kGroupLanes, bool kFull, int kRankedNumber>
struct RegisterRouter {
  static constexpr bool kVectors = kFull && kValues % 4 == 0;
  static constexpr Score kRanked = static_cast<Score>(kRankedNumber);
  static constexpr bool kBiased = kRanked != Score::kLogit;

  static int choose(const SlotSource& source, const void* logits) {
    int first = lane_index() * kValues;
    int count = kValues;
    if constexpr (!kFull) {
      const int group = lane_index() / kGroupLanes;
      const int offset = lane_index() % kGroupLanes * source.lane_experts;
      first = group * source.group_size + offset;
      count = at_most(source.group_size - offset, source.lane_experts);
      if (group >= source.routing.groups) count = 0;
    }
    const Vector& bias = source.routing.bias;
    LaneValues<kValues, kVectors> own_logits;
    LaneValues<kValues, kVectors> own_biases;
    own_logits.load(source.logit_format, logits, first, count);
    if (kBiased && bias.data) own_biases.load(bias.format, bias.data, first, count);
    float scores[kValues];
    own_logits.widen_to(source.logit_format, scores);
    if constexpr (kBiased) {
      float biases[kValues];
      own_biases.widen_to(bias.format, biases);
      apply_score<kRanked>(scores, whole_row<kRanked>(source, logits));
#pragma unroll
      for (int i = 0; i < kValues; ++i) scores[i] = formats::add(scores[i], biases[i]);
    }

    uint32_t keys[kValues];
    uint32_t queue[kValues];
#pragma unroll
    for (int i = 0; i < kValues; ++i) {
      queue[i] = keys[i] = key_without_branch(scores[i]) & (i < count ? ~0u : 0u);
    }
    sort_descending(queue);
    if constexpr (kGroupLanes < kWarpLanes) {
      if (!keeps_group(source, {queue[0], kValues > 1 ? queue[1 % kValues] : 0})) queue[0] = 0;
    }
    return select(keys, queue, first, source.routing.top_k);
  }

  // Lanes past the last group have the lowest key, and so never come before a real group.
  static bool keeps_group(const SlotSource& source, TopTwo top) {
#pragma unroll
    for (int distance = 1; distance < kGroupLanes; distance *= 2) {
      const uint32_t second = __shfl_xor_sync(kAllLanes, top.second, distance);
      top.add(__shfl_xor_sync(kAllLanes, top.best, distance));
      top.second = at_least(top.second, second);
    }
    const uint32_t own = formats::group_key(kRanked, top.best, top.second);
    const int group = lane_index() / kGroupLanes;
    int better = 0;
#pragma unroll
    for (int other = 0; other < kWarpLanes / kGroupLanes; ++other) {
      better += __shfl_sync(kAllLanes, own, other * kGroupLanes) > own - (other < group);
    }
    return better < source.routing.top_groups;
  }

  // Each round takes the largest head of the lanes' sorted keys. Ids are worked out afterwards,
  // for all rounds at once.
  static int select(const uint32_t (&keys)[kValues], uint32_t (&queue)[kValues], int first,
                    int top_k) {
    uint32_t chosen_key = 0;
    unsigned holders = 1;
#pragma unroll 1
    for (int round = 0; round < top_k; ++round) {
      const uint32_t best = __reduce_max_sync(kAllLanes, queue[0]);
      const unsigned tied = __ballot_sync(kAllLanes, queue[0] == best);
      const bool taken = queue[0] == best && (tied & earlier_lanes()) == 0;
#pragma unroll
      for (int i = 0; i < kValues; ++i) {
        if (taken) queue[i] = i + 1 < kValues ? queue[(i + 1) % kValues] : 0;
      }
      if (lane_index() == round) {
        chosen_key = best;
        holders = tied;
      }
    }

    const int holder = __ffs(holders) - 1;
    unsigned places = 0;
#pragma unroll
    for (int i = 0; i < kValues; ++i) {
      places |= unsigned{__shfl_sync(kAllLanes, keys[i], holder) == chosen_key} << i;
    }
    const int holder_first = __shfl_sync(kAllLanes, first, holder);
    const bool chosen = lane_index() < top_k;
    if (__any_sync(kAllLanes, chosen && __popc(places) > 1)) {
      // A lane gave the same key in several rounds; they take its places in order.
      const unsigned same = __match_any_sync(kAllLanes, formats::rank(chosen_key, holder));

#pragma unroll 1
      for (int i = __popc(same & earlier_lanes()); i > 0; --i) places &= places - 1;
    }
    return chosen ? holder_first + __ffs(places) - 1 : 0;
  }
};

// For more experts or groups than registers hold: every round reads the logits again.
template <int kRankedNumber>
struct StreamingRouter {
  static constexpr Score kRanked = static_cast<Score>(kRankedNumber);

  static int choose(const SlotSource& source, const void* logits) {
    const Routing& routing = source.routing;
    const formats::WholeRow row = whole_row<kRanked>(source, logits);
    uint64_t last_group = ~uint64_t{0};
    for (int round = 0; round < routing.top_groups && routing.groups > 1; ++round) {
      uint64_t best = 0;
      for (int group = lane_index(); group < routing.groups; group += kWarpLanes) {
        keep_best_below(best, group_rank(source, logits, row, group), last_group);
      }
      last_group = warp_best(best);
    }

    // Lanes take whole groups if there are any, else single experts.
    const int run = routing.groups > 1 ? source.group_size : 1;
    uint64_t last = ~uint64_t{0};
    int id = 0;
    for (int round = 0; round < routing.top_k; ++round) {
      uint64_t best = 0;
      for (int i = lane_index(); i * run < source.placement.num_experts; i += kWarpLanes) {
        const bool kept = routing.groups == 1 || group_rank(source, logits, row, i) >= last_group;
#pragma unroll 1
        for (int expert = i * run; expert < (i + 1) * run; ++expert) {
          const uint32_t key = kept ? key_of(source, logits, row, expert) : formats::kMaskedKey;
          keep_best_below(best, formats::rank(key, expert), last);
        }
      }
      last = warp_best(best);
      if (lane_index() == round) id = formats::index_of_rank(last);
    }
    return id;
  }

  static uint32_t key_of(const SlotSource& source, const void* logits, const formats::WholeRow& row,
                         int expert) {
    return formats::order_key(
        formats::selection_score(kRanked, formats::load_plain(logits, source.logit_format, expert),
                                 row, formats::read_vector(source.routing.bias, 0, expert, 0)));
  }

  static uint64_t group_rank(const SlotSource& source, const void* logits,
                             const formats::WholeRow& row, int group) {
    TopTwo top;
#pragma unroll 1
    for (int i = 0; i < source.group_size; ++i) {
      top.add(key_of(source, logits, row, group * source.group_size + i));
    }
    return formats::rank(formats::group_key(kRanked, top.best, top.second), group);
  }

  static void keep_best_below(uint64_t& best, uint64_t rank, uint64_t bound) {
    if (rank < bound && rank > best) best = rank;
  }

  static uint64_t warp_best(uint64_t rank) {
    const auto own = static_cast<uint32_t>(rank >> 32);
    const uint32_t high = __reduce_max_sync(kAllLanes, own);
    const uint32_t low =
        __reduce_max_sync(kAllLanes, own == high ? static_cast<uint32_t>(rank) : 0);
    return uint64_t{high} << 32 | low;
  }
};

}  // namespace narrowmm::stages
