// Every block routes all the tokens for itself, and sorts their slots into groups. Blocks agree
// because they do the same arithmetic on the same values.
#pragma once

#include "cuda/kernels/decode/choices.cuh"

namespace narrowmm::stages::decode {

// A set of tokens has a bit for each. This is the place in it of the one token in `token`.
inline int place_among(uint32_t tokens, uint32_t token) { return __popc(tokens & (token - 1)); }

struct Group {
  static Group of(uint32_t expert, uint32_t tokens, uint32_t first) {
    return {expert << 16 | tokens << 8 | first};
  }

  uint32_t expert() const { return bits >> 16; }
  uint32_t tokens() const { return bits >> 8 & 255; }
  int first() const { return bits & 255; }  // position
  int end() const { return first() + __popc(tokens()); }

  // A set of one token, or of none.
  uint32_t token_of(int member) const { return tokens() & (1 + (1 << kGroupSlots)) << member; }
  // Lanes of an absent member multiply the first one's vector, and drop the result.
  uint32_t token_read_by(int member) const {
    return token_of(member) != 0 ? token_of(member) : tokens() & -tokens();
  }
  int position_of(uint32_t token) const { return first() + place_among(tokens(), token); }

  uint32_t bits;
};

struct SlotTable {
  struct {
    uint32_t expert;  // all ones if it has none
    float factor;
  } slots[kMostSlots];
  Group starting_at[kMostSlots];  // each position; 0 if none does
  float factors[kMostSlots];      // by position
  Group groups[kMostSlots];
  int group_count;
};
static_assert(sizeof(SlotTable) + 64 <= kTableBytes);

inline SlotTable& slot_table() {
  __shared__ SlotTable table;
  return table;
}

inline int group_count() { return __shfl_sync(kAllLanes, slot_table().group_count, 0); }

// Brings a kernel's arguments close, all at once, and clears the table.
template <class KernelParams>
void warm_up(const KernelParams& params, int warp) {
  constexpr int kLineBytes = 64;
  SlotTable& table = slot_table();
#pragma unroll 1
  for (int line = warp; line * kLineBytes < sizeof(params); line += block_warps()) {
    table.factors[line] = reinterpret_cast<const float*>(&params)[line * kLineBytes / 4];
  }
  if (threadIdx.x < kMostSlots) table.starting_at[threadIdx.x] = {};
  __syncthreads();
}

// One token's slots, which its own warp wrote, are a group each.
inline void group_singly(int slots) {
  SlotTable& table = slot_table();
  __syncwarp();
  const auto own = table.slots[at_most(lane_index(), slots - 1)];
  const bool live = lane_index() < slots && own.expert != ~0U;
  const unsigned lanes = __ballot_sync(kAllLanes, live);
  const int position = __popc(lanes & earlier_lanes());
  if (live) {
    table.groups[position] = Group::of(own.expert, 1, position);
    table.factors[position] = own.factor;
  }
  if (lane_index() == 0) table.group_count = __popc(lanes);
}

// Groups are in the order of their experts. Of an expert's slots that can be member m, the n-th
// joins its n-th group. Four lanes find a slot's position by counting, one for each member.
inline void find_position(const Params& params, int slot, int slots) {
  SlotTable& table = slot_table();
  const int per_token = params.slots_per_token.value;
  const int member = threadIdx.x % kGroupSlots;
  const auto own = table.slots[at_most(slot, slots - 1)];
  const int token = params.slots_per_token.divide(slot);
  int smaller = 0;
  int equal = 0;
  int earlier = 0;
  int equal_in_first = 0;
#pragma unroll 1
  for (int other = member; other < params.source.tokens; other += kGroupSlots) {
#pragma unroll 4
    for (int i = other * per_token; i < (other + 1) * per_token; ++i) {
      const uint32_t expert = table.slots[i].expert;
      smaller += expert < own.expert;
      equal += expert == own.expert;
      earlier += expert == own.expert && i < slot;
    }
    if (other == member) equal_in_first = equal;
  }
  const int rank = __shfl_sync(kAllLanes, earlier, token % kGroupSlots, kGroupSlots);
  const uint32_t peer = rank < equal_in_first ? 1 : rank < equal ? 1 << kGroupSlots : 0;
  Group group = Group::of(0, peer << member, smaller + at_most(equal, rank));
  group.bits += __shfl_xor_sync(kAllLanes, group.bits, 1);
  group.bits += __shfl_xor_sync(kAllLanes, group.bits, 2);
  if (member != 0 || slot >= slots || own.expert == ~0U) return;
  const int position = group.position_of(1U << token);
  table.factors[position] = own.factor;
  if (position == group.first()) table.starting_at[position] = {group.bits | own.expert << 16};
}

// One warp numbers the groups.
inline void list_groups(int slots) {
  SlotTable& table = slot_table();
  int count = 0;
#pragma unroll 1
  for (int first = 0; first < slots; first += kWarpLanes) {
    const Group group = table.starting_at[first + lane_index()];
    const unsigned lanes = __ballot_sync(kAllLanes, group.bits != 0);
    if (group.bits != 0) table.groups[count + __popc(lanes & earlier_lanes())] = group;
    count += __popc(lanes);
  }
  if (lane_index() == 0) table.group_count = count;
}

// Fills slot_table(), where a slot's factor is factor_of(Slot). The whole block calls this, after
// warm_up().
template <class Slots, class FactorOf>
void route_into_groups(const Params& params, int warp, FactorOf factor_of) {
  constexpr int kWarpSlots = kWarpLanes / kGroupSlots;
  const int slots = params.source.tokens * params.slots_per_token.value;
  const SlotSource source = Slots::prepare(params);
  for_each_local_slot<Slots>(source, 0, params.source.tokens, [&](int index, Slot slot) {
    slot_table().slots[index] = {static_cast<uint32_t>(slot.expert), factor_of(slot)};
  });
  if (params.source.tokens == 1 && slots <= kWarpLanes) {
    if (warp == 0) group_singly(slots);
  } else {
    __syncthreads();
#pragma unroll 1
    for (int first = warp * kWarpSlots; first < slots; first += block_warps() * kWarpSlots) {
      find_position(params, first + lane_index() / kGroupSlots, slots);
    }
    __syncthreads();
    if (warp == 0) list_groups(slots);
  }
  __syncthreads();
}

}  // namespace narrowmm::stages::decode
