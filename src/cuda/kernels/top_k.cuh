// Chooses one token's experts with a warp, in the order that formats/routing_math.h defines.
// In both routers, choose() gives lane j the j-th best expert, and lanes from top_k on expert 0.
#pragma once

#include "cuda/kernels/collectives.cuh"
#include "cuda/kernels/dispatch_params.h"
#include "cuda/kernels/float_access.cuh"
#include "formats/routing_math.h"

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

// Each lane holds up to kValues neighbouring experts, and each group has lanes of its own. So of
// two equal keys, the lower lane has the lower id. Unused places hold key 0.
template <int kValues>
struct RegisterRouter {
  static int choose(const SlotSource& source, const void* logits) {
    const int group = lane_index() >> source.group_shift;
    const int offset = (lane_index() - (group << source.group_shift)) * source.lane_experts;
    const int first = group * source.group_size + offset;
    const int count = group < source.routing.groups
                          ? at_most(source.group_size - offset, source.lane_experts)
                          : 0;
    uint32_t keys[kValues];
    load_keys(source, logits, first, count, keys);
    if (source.routing.groups > 1) drop_groups(source, group, keys);
    return select(keys, first, source.routing.top_k);
  }

  static void load(Format format, const void* data, int first, int count,
                   uint32_t (&bits)[kValues]) {
    if (format == Format::kFp32) {
#pragma unroll
      for (int i = 0; i < kValues; ++i) {
        bits[i] = i < count ? (static_cast<const uint32_t*>(data) + first)[i] : 0;
      }
    } else {
#pragma unroll
      for (int i = 0; i < kValues; ++i) {
        bits[i] = i < count ? (static_cast<const uint16_t*>(data) + first)[i] : 0;
      }
    }
  }

  static void load_keys(const SlotSource& source, const void* logits, int first, int count,
                        uint32_t (&keys)[kValues]) {
    load(source.logit_format, logits, first, count, keys);
    float scores[kValues];
    if (formats::uses_bias(source.routing.method)) {
      const Vector& bias = source.routing.bias;
      uint32_t biases[kValues];
      load(bias.format, bias.data, first, bias.data ? count : 0, biases);
      sigmoids(source.logit_format, keys, scores);
#pragma unroll
      for (int i = 0; i < kValues; ++i) {
        scores[i] = formats::add(scores[i], widen(bias.format, biases[i]));
      }
    } else {
#pragma unroll
      for (int i = 0; i < kValues; ++i) scores[i] = widen(source.logit_format, keys[i]);
    }
#pragma unroll
    for (int i = 0; i < kValues; ++i) keys[i] = i < count ? formats::order_key(scores[i]) : 0;
  }

  // formats::sigmoid() with no branch between the values, so that their latencies overlap.
  static void sigmoids(Format format, const uint32_t (&logits)[kValues], float (&out)[kValues]) {
    float divisors[kValues];
    bool in_range = true;
#pragma unroll
    for (int i = 0; i < kValues; ++i) {
      divisors[i] = formats::add(1.0f, formats::exponential(-widen(format, logits[i])));
      out[i] = reciprocal_in_range(divisors[i]);
      in_range &= divisors[i] < 0x1p120f;
    }
    if (in_range) return;
#pragma unroll
    for (int i = 0; i < kValues; ++i) out[i] = divide_out_of_line(1.0f, divisors[i]);
  }

  static void drop_groups(const SlotSource& source, int group, uint32_t (&keys)[kValues]) {
    TopTwo top;
#pragma unroll
    for (const uint32_t key : keys) top.add(key);
#pragma unroll 1
    for (int distance = 1; distance < 1 << source.group_shift; distance *= 2) {
      const uint32_t second = __shfl_xor_sync(kAllLanes, top.second, distance);
      top.add(__shfl_xor_sync(kAllLanes, top.best, distance));
      top.second = at_least(top.second, second);
    }
    const uint32_t own = formats::group_key(top.best, top.second, source.group_size);
    int better = 0;
#pragma unroll 4
    for (int other = 0; other < source.routing.groups; ++other) {
      const uint32_t key = __shfl_sync(kAllLanes, own, other << source.group_shift);
      better += formats::rank(key, other) > formats::rank(own, group);
    }
    // Dropped experts take key 1, above the unused places, so NaN moves up to 2.
    const bool kept = better < source.routing.top_groups;
#pragma unroll
    for (uint32_t& key : keys) key = kept ? key + (key == formats::kNanKey) : at_most(key, 1u);
  }

  // Each round takes the largest head of the lanes' sorted keys. Ids are worked out afterwards,
  // for all rounds at once.
  static int select(const uint32_t (&keys)[kValues], int first, int top_k) {
    uint32_t queue[kValues];
#pragma unroll
    for (int i = 0; i < kValues; ++i) queue[i] = keys[i];
    sort_descending(queue);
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
      for (int i = __popc(same & earlier_lanes()); i > 0; --i) places &= places - 1;
    }
    return chosen ? holder_first + __ffs(places) - 1 : 0;
  }
};

// For more experts or groups than registers hold: every round reads the logits again.
struct StreamingRouter {
  static int choose(const SlotSource& source, const void* logits) {
    const Routing& routing = source.routing;
    uint64_t last_group = ~uint64_t{0};
    for (int round = 0; round < routing.top_groups && routing.groups > 1; ++round) {
      uint64_t best = 0;
      for (int group = lane_index(); group < routing.groups; group += kWarpLanes) {
        keep_best_below(best, group_rank(source, logits, group), last_group);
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
        const bool kept = routing.groups == 1 || group_rank(source, logits, i) >= last_group;
#pragma unroll 1
        for (int expert = i * run; expert < (i + 1) * run; ++expert) {
          const uint32_t key = kept ? key_of(source, logits, expert) : formats::kMaskedKey;
          keep_best_below(best, formats::rank(key, expert), last);
        }
      }
      last = warp_best(best);
      if (lane_index() == round) id = formats::index_of_rank(last);
    }
    return id;
  }

  static uint32_t key_of(const SlotSource& source, const void* logits, int expert) {
    return formats::order_key(formats::selection_score(
        source.routing.method, formats::load_plain(logits, source.logit_format, expert),
        formats::read_vector(source.routing.bias, 0, expert, 0)));
  }

  static uint64_t group_rank(const SlotSource& source, const void* logits, int group) {
    TopTwo top;
#pragma unroll 1
    for (int i = 0; i < source.group_size; ++i) {
      top.add(key_of(source, logits, group * source.group_size + i));
    }
    return formats::rank(formats::group_key(top.best, top.second, source.group_size), group);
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
