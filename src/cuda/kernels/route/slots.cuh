// Produces each slot's expert and weight, from logits or from a caller's choices.
// for_each() calls emit(slot, id, weight) once for each routed slot of tokens [begin, end).
#pragma once

#include "cuda/kernels/ptx/dependent_launch.cuh"
#include "cuda/kernels/route/top_k.cuh"

namespace narrowmm::stages {

template <class Router>
struct RoutedSlots {
  template <class Emit>
  static void for_each(const SlotSource& source, int begin, int end, Emit emit) {
    // The shuffle tells the compiler that the warp stays together.
    const int warp = __shfl_sync(kAllLanes, warp_index(), 0);
#pragma unroll 1
    for (unsigned token = begin + warp; token < static_cast<unsigned>(end);
         token += block_warps()) {
      const char* logits =
          static_cast<const char*>(source.logits) + token * source.logit_stride_bytes;
      const int id = Router::choose(source, logits);
      const float weight = weigh<Router>(source, logits, id);
      if (lane_index() < source.routing.top_k) {
        emit(token * source.slots_per_token() + lane_index(), id, weight);
      }
    }
  }
};

struct GivenSlots {
  template <class Emit>
  static void for_each(const SlotSource& source, int begin, int end, Emit emit) {
    const Choices& choices = source.choices;
    const int top_k = source.routing.top_k;
    const int shared = source.placement.shared_experts;

#pragma unroll 1
    for (unsigned i = begin * top_k + threadIdx.x; i < static_cast<unsigned>(end * top_k);
         i += blockDim.x) {
      const int64_t id = choices.wide_ids ? static_cast<const int64_t*>(choices.ids)[i]
                                          : static_cast<const int32_t*>(choices.ids)[i];
      const float weight = choices.packed ? __uint_as_float(static_cast<uint32_t>(id) << 16)
                                          : formats::read_vector(choices.weights, 0, i, 1);
      emit(shared == 0 ? i : i + i / top_k * shared, choices.packed ? id >> 16 : id, weight);
    }
  }
};

// The local index of any id, or -1.
inline int local_expert(const Placement& placement, int64_t id) {
  if (id < 0 || (placement.expert_map && id >= placement.num_experts)) return -1;
  const int64_t local =
      placement.expert_map ? placement.expert_map[id] : id - placement.expert_offset;
  return local >= 0 && local < placement.local_experts ? static_cast<int>(local) : -1;
}

inline bool is_padded(const SlotSource& source, unsigned token) {
  return source.padding && source.padding[token] != 0;
}

// `index` counts routed slots only.
inline void report_choice(const SlotSource& source, int index, int64_t id, float weight) {
  if (source.chosen_ids) source.chosen_ids[index] = id == static_cast<int32_t>(id) ? id : -1;
  if (source.chosen_weights) source.chosen_weights[index] = weight;
}

// Calls emit(slot, Slot) for every slot of share `share`, those of shared experts too.
template <class Slots, class Emit>
void for_each_local_slot(const SlotSource& source, int share, int share_tokens, Emit emit) {
  const int begin = share * share_tokens;
  const int end = begin + at_most(share_tokens, source.tokens - begin);
  Slots::for_each(source, begin, end, [&](int slot, int64_t id, float weight) {
    if (source.padding || source.chosen_ids || source.chosen_weights) {
      const unsigned token = source.token_of(slot);
      if (is_padded(source, token)) {
        id = -1;
        weight = 0;
      }
      report_choice(source, slot - token * source.placement.shared_experts, id, weight);
    }
    emit(slot, Slot{local_expert(source.placement, id), weight});
  });
#pragma unroll 1
  for (int i = 0; i < source.placement.shared_experts; ++i) {
#pragma unroll 1
    for (unsigned token = begin + threadIdx.x; token < static_cast<unsigned>(end);
         token += blockDim.x) {
      emit(token * source.slots_per_token() + source.routing.top_k + i,
           is_padded(source, token) ? Slot{-1, 0} : Slot{source.placement.local_experts + i, 1.0f});
    }
  }
}

// The warp fetches `count` values while the previous kernel still runs.
inline void prefetch_values(const void* data, Format format, int64_t count) {
  constexpr int kFetchBytes = 64;
#pragma unroll 1
  for (int64_t offset = lane_index() * kFetchBytes; offset < count * float_bytes(format);
       offset += kWarpLanes * kFetchBytes) {
    prefetch_to_l2(static_cast<const char*>(data) + offset);
  }
}

inline void prefetch_routing(const SlotSource& source, int64_t token) {
  if (!source.logits || token >= source.tokens) return;
  const Vector& bias = source.routing.bias;
  const int experts = source.placement.num_experts;
  prefetch_values(static_cast<const char*>(source.logits) + token * source.logit_stride_bytes,
                  source.logit_format, experts);
  if (bias.data) prefetch_values(bias.data, bias.format, experts);
}

// A warp per token.
template <class Slots>
__global__ void __launch_bounds__(kDispatchThreads, 1)
    route_kernel(const __grid_constant__ RouteParams params) {
  wait_for_predecessor();
  release_successor();
  const int begin = blockIdx.x * block_warps();
  const int end = begin + at_most(block_warps(), params.source.tokens - begin);
  Slots::for_each(params.source, begin, end, [&](int slot, int id, float weight) {
    params.ids[slot] = id;
    params.weights[slot] = weight;
  });
}

}  // namespace narrowmm::stages
