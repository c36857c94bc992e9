// Every block routes all the tokens for itself, and sorts their slots into groups. Blocks agree
// because they do the same arithmetic on the same values.
#pragma once

#include "cuda/kernels/decode/choices.cuh"

namespace narrowmm::stages::decode {

// A position is a slot's place in the order of experts.
struct Sorted {
  static constexpr uint32_t kNoExpert = 0xFFFF;

  uint32_t slot : 7;
  uint32_t token : 4;
  uint32_t member : 2;  // of its group
  uint32_t count : 3;   // in a group's first member, of the group
  uint32_t expert : 16;
};

struct Group {
  static Group of(uint32_t expert, uint32_t first, uint32_t count) {
    return {expert << 16 | count << 8 | first};
  }

  uint32_t expert() const { return bits >> 16; }
  int first() const { return bits & 255; }  // position
  int count() const { return bits >> 8 & 255; }
  int end() const { return first() + count(); }

  uint32_t bits;
};

struct alignas(8) SlotUse {
  static constexpr int kNowhere = kMostSlots * kGroupSlots;

  int place;  // group * kGroupSlots + member
  float factor;
};

struct SlotTable {
  alignas(16) uint32_t keys[kMostSlots];  // expert << 8 | slot, so that slots with none come last
  Sorted sorted[kMostSlots];
  Group groups[kMostSlots];
  SlotUse uses[kMostSlots];
  int group_count;
};
static_assert(sizeof(SlotTable) <= kTableBytes);

inline SlotTable& slot_table() {
  __shared__ SlotTable table;
  return table;
}

// A block's barrier must come between this and route_into_groups().
inline void clear_keys() {
  if (threadIdx.x < kMostSlots) slot_table().keys[threadIdx.x] = ~0U;
}

// Thread s finds the position of slot s by counting.
inline void sort_by_expert(const Params& params, int slots) {
  SlotTable& table = slot_table();
  const uint32_t own = table.keys[threadIdx.x];
  uint32_t position = 0;
  uint32_t expert_begin = 0;
  uint32_t expert_end = 0;
#pragma unroll 2
  for (int i = 0; i < slots; i += 4) {
    const uint4 four = *reinterpret_cast<const uint4*>(table.keys + i);
    const uint32_t keys[] = {four.x, four.y, four.z, four.w};
#pragma unroll
    for (const uint32_t key : keys) {
      position += key < own;
      expert_begin += key < (own & ~255U);
      expert_end += key < (own | 255U);
    }
  }
  const uint32_t rank = position - expert_begin;
  const uint32_t group_slots = params.group_slots.value;
  table.sorted[position] = {threadIdx.x,
                            static_cast<uint32_t>(params.slots_per_token.divide(threadIdx.x)),
                            rank - params.group_slots.divide(rank) * group_slots,
                            at_most(expert_end - position, group_slots), own >> 8};
}

// One warp numbers the groups.
inline void list_groups(int slots) {
  SlotTable& table = slot_table();
  int count = 0;
#pragma unroll 1
  for (int first = 0; first < slots; first += kWarpLanes) {
    const int position = first + lane_index();
    const Sorted own = table.sorted[at_most(position, slots - 1)];
    const bool live = position < slots && own.expert != Sorted::kNoExpert;
    const bool leads = live && own.member == 0;
    const unsigned leaders = __ballot_sync(kAllLanes, leads);
    const int group = count + __popc(leaders & earlier_lanes()) - (leads ? 0 : 1);
    if (leads) table.groups[group] = Group::of(own.expert, position, own.count);
    if (position < slots) {
      table.uses[own.slot].place = live ? group * kGroupSlots + own.member : SlotUse::kNowhere;
    }
    count += __popc(leaders);
  }
  if (lane_index() == 0) table.group_count = count;
}

// Fills slot_table(), where a slot's factor is factor_of(Slot). The whole block calls this,
// after Slots::prepare().
template <class Slots, class FactorOf>
void route_into_groups(const Params& params, FactorOf factor_of) {
  SlotTable& table = slot_table();
  const int slots = params.source.tokens * params.slots_per_token.value;
  for_each_local_slot<Slots>(params.source, 0, params.source.tokens, [&](int index, Slot slot) {
    table.keys[index] = static_cast<uint32_t>(slot.expert) << 8 | index;
    table.uses[index].factor = factor_of(slot);
  });
  __syncthreads();
  if (threadIdx.x < slots) sort_by_expert(params, slots);
  __syncthreads();
  if (threadIdx.x < kWarpLanes) list_groups(slots);
  __syncthreads();
}

}  // namespace narrowmm::stages::decode
