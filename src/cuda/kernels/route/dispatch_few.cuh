// Routes, sorts and quantises a few tokens in one launch.
//
// The blocks of the first cluster route a share of the tokens each, and write their slots into the
// first block's shared memory. That block sorts them. Later blocks quantise and prefetch.
#pragma once

#include "cuda/kernels/quantize/quantize_aligned.cuh"
#include "cuda/kernels/route/first_experts.cuh"
#include "cuda/kernels/route/slots.cuh"
#include "cuda/kernels/route/sorted_rows.cuh"

namespace narrowmm::stages {

// Returns false in the routing blocks; any other block quantises its share of the tokens.
template <class Tokens>
bool quantize_if_spare(const FewTokensParams& params) {
  const int block = static_cast<int>(blockIdx.x) - params.routing_blocks;
  if (block < 0) return false;
  const Matrix& x = params.tokens.in;
  if (block < x.rows && warp_index() == 0 && x.layout == Layout::kRowMajor) {
    prefetch_values(row_address(x, 0, block), x.format, x.columns);
  }
  const int blocks = gridDim.x - params.routing_blocks;
  wait_for_predecessor();
  release_successor();
  prefetch_first_experts(params.first_experts, block, blocks);
  Tokens::run(params.tokens, params.source.tokens, block, blocks);
  return true;
}

// Up to 32 slots need no counters and no barrier: each lane compares its slot with all the others.
inline void sort_in_warp(const FewTokensParams& params, const Slot* slots, int count) {
  const SortedRows& out = params.out;
  const Slot own = lane_index() < count ? slots[lane_index()] : Slot{-1, 0};
  unsigned lower = 0;
  unsigned same = 0;
#pragma unroll 4
  for (int i = 0; i < count; ++i) {
    const int other = slots[i].expert;
    lower |= unsigned{other >= 0 && other < own.expert} << i;
    same |= unsigned{other == own.expert} << i;
  }
  const bool local = own.expert >= 0;
  const int rank = __popc(same & earlier_lanes());
  const int tile = tiles_for(rank + 1, out.token_tile) - 1;
  const bool starts_tile = local && rank == tile * out.token_tile;
  const unsigned starts = __ballot_sync(kAllLanes, starts_tile);
  const Offsets totals{__popc(__ballot_sync(kAllLanes, local)), __popc(starts)};
  if (starts_tile) {
    out.tiles.entries[__popc(starts & lower) + tile] =
        TileEntry::of(own.expert, __popc(lower), __popc(same), tile);
  }
  if (lane_index() < count) {
    place_slot(out, lane_index(), params.source.token_of(lane_index()), own,
               local ? __popc(lower) + rank : -1);
  }
  close_rows(out, totals, lane_index(), kWarpLanes);
}

// Each expert's count becomes the cursor that hands out its rows.
inline void sort_in_block(const FewTokensParams& params, const Slot* slots, int count,
                          int32_t* counts) {
  const SortedRows& out = params.out;
  const Offsets totals = scan_experts(
      counts, params.source.batches(), out.token_tile, [&](int expert, int rows, Offsets before) {
        counts[expert] = before.rows;
        write_tiles(out.tiles.entries + before.tiles, expert, before.rows, rows, out.token_tile);
      });
  __syncthreads();
#pragma unroll 1
  for (int slot = threadIdx.x; slot < count; slot += blockDim.x) {
    const Slot own = slots[slot];
    const int row = own.expert < 0 ? -1 : atomicAdd(&counts[own.expert], 1);
    place_slot(out, slot, params.source.token_of(slot), own, row);
  }
  close_rows(out, totals, threadIdx.x, blockDim.x);
}

// Dynamic shared memory: a Slot for each slot, then a count for each local expert.
template <class Slots, class Tokens>
__global__ void __launch_bounds__(kDispatchThreads, 1)
    dispatch_few_kernel(const __grid_constant__ FewTokensParams params) {
  const SlotSource& source = params.source;
  const int block = blockIdx.x;
  if (quantize_if_spare<Tokens>(params)) {
    const int busy = params.routing_blocks + params.quantizing_blocks;
    if (block >= busy)
      prefetch_chosen_experts<Slots>(params.first_experts, source, block - busy, gridDim.x - busy);
    return;
  }

  prefetch_routing(source, block * params.block_tokens + warp_index());
  const bool clustered = params.routing_blocks > 1;
  const int count = source.tokens * source.slots_per_token();
  const bool counted = count > kWarpLanes;
  Slot* slots = dynamic_shared<Slot>();
  int32_t* counts = reinterpret_cast<int32_t*>(slots + count);
  if (counted && block == 0) {
#pragma unroll 1
    for (int i = threadIdx.x; i < source.batches(); i += blockDim.x) counts[i] = 0;
  }
  Slot* first_slots = in_first_block(slots, clustered);
  int32_t* first_counts = reinterpret_cast<int32_t*>(first_slots + count);
  sync_cluster(clustered);
  wait_for_predecessor();
  release_successor();

  for_each_local_slot<Slots>(source, block, params.block_tokens, [&](int slot, Slot chosen) {
    first_slots[slot] = chosen;
    if (counted && chosen.expert >= 0) atomicAdd(&first_counts[chosen.expert], 1);
  });
  sync_cluster(clustered);
  if (block != 0) return;
  if (counted) {
    sort_in_block(params, slots, count, counts);
  } else if (warp_index() == 0) {
    sort_in_warp(params, slots, count);
  }
}

// The slots of a single routed token have distinct experts, so there is nothing to sort: each local
// slot is a row and a tile, in the order of the slots. One warp does it all in registers.
template <class Router, class Tokens>
__global__ void __launch_bounds__(kDispatchThreads, 1)
    dispatch_one_kernel(const __grid_constant__ FewTokensParams params) {
  if (quantize_if_spare<Tokens>(params) || __shfl_sync(kAllLanes, warp_index(), 0) != 0) return;
  const SlotSource& source = params.source;
  const SortedRows& out = params.out;
  prefetch_routing(source, 0);
  const int slot = lane_index();
  const int shared = slot - source.routing.top_k;
  const bool exists = slot < source.slots_per_token();
  wait_for_predecessor();
  release_successor();

  const bool padded = is_padded(source, 0);
  const int id = Router::choose(source, source.logits);
  const float weight = weigh<Router>(source, source.logits, id);
  const int routed = id - source.placement.expert_offset;
  const Slot own =
      shared < 0 ? Slot{routed, weight} : Slot{source.placement.local_experts + shared, 1.0f};
  const bool local =
      !padded && (shared < 0 ? routed >= 0 && routed < source.placement.local_experts : exists);
  const unsigned locals = __ballot_sync(kAllLanes, local);
  const int row = __popc(locals & earlier_lanes());
  const int rows = __popc(locals);
  if (local) out.tiles.entries[row] = TileEntry::of(own.expert, row, 1, 0);
  if (slot >= rows && slot < out.tiles.capacity) clear_entry(out.tiles.entries[slot]);
  if (slot == 0) {
    *out.total = rows;
    *out.tiles.header = {rows, {}};
  }
  if (exists) place_slot(out, slot, 0, own, local ? row : -1);
  if (shared < 0) report_choice(source, slot, padded ? -1 : id, padded ? 0 : weight);
}

}  // namespace narrowmm::stages
