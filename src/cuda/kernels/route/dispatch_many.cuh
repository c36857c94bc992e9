// Routes and sorts any number of tokens in two launches, with a block for each share of the tokens.
//
// The first counts each share's slots per expert. In the second, every block sums those counts for
// itself, and so knows where its own slots go without waiting for another block.
#pragma once

#include "cuda/kernels/quantize/quantize_aligned.cuh"
#include "cuda/kernels/route/first_experts.cuh"
#include "cuda/kernels/route/slots.cuh"
#include "cuda/kernels/route/sorted_rows.cuh"

namespace narrowmm::stages {

// Dynamic shared memory: shares.words words of counts. Blocks after the shares prefetch.
template <class Slots>
__global__ void __launch_bounds__(kDispatchThreads, 1)
    count_slots_kernel(const __grid_constant__ ManyTokensParams params) {
  const Shares& shares = params.shares;
  uint32_t* counts = dynamic_shared<uint32_t>();

#pragma unroll 1
  for (int i = warp_index(); i < at_most(shares.tokens, 4 * block_warps()); i += block_warps()) {
    prefetch_routing(params.source, int64_t{blockIdx.x} * shares.tokens + i);
  }
#pragma unroll 1
  for (int i = threadIdx.x; i < shares.words; i += kDispatchThreads) counts[i] = 0;
  __syncthreads();
  wait_for_predecessor();
  release_successor();
  if (blockIdx.x >= shares.count) {
    return prefetch_first_experts(params.first_experts, blockIdx.x - shares.count,
                                  gridDim.x - shares.count);
  }
  for_each_local_slot<Slots>(params.source, blockIdx.x, shares.tokens, [&](int slot, Slot chosen) {
    params.out.slot_to_row[slot] = chosen.expert;
    if (params.out.slot_weights) params.out.slot_weights[slot] = chosen.weight;
    if (chosen.expert < 0) return;
    atomicAdd(&counts[shares.word_of(chosen.expert)], 1u << shares.shift_of(chosen.expert));
  });
  __syncthreads();

#pragma unroll 1
  for (int i = threadIdx.x; i < shares.words; i += kDispatchThreads) {
    shares.counts[int64_t{blockIdx.x} * shares.words + i] = counts[i];
  }
}

// What a block of the second launch knows. Dynamic shared memory: twice shares.words words, then
// two counts for each local expert.
struct Share {
  int32_t* totals;   // each expert's slots
  int32_t* cursors;  // those in earlier shares
  int64_t begin;     // this share's slots
  int64_t end;

  explicit Share(const ManyTokensParams& params)
      : totals(dynamic_shared<int32_t>() + 2 * params.shares.words),
        cursors(totals + params.source.batches()) {
    const int slots_per_token = params.source.slots_per_token();
    const int64_t share_slots = int64_t{params.shares.tokens} * slots_per_token;
    begin = blockIdx.x * share_slots;
    end = at_most(begin + share_slots, int64_t{params.source.tokens} * slots_per_token);
    for (int i = threadIdx.x; i < 2 * params.shares.words; i += kDispatchThreads)
      dynamic_shared<uint32_t>()[i] = 0;
    __syncthreads();
  }

  // Fills `totals` and `cursors`, once the first launch has finished.
  void sum_counts(const ManyTokensParams& params) const {
    const Shares& shares = params.shares;
    uint32_t* all = dynamic_shared<uint32_t>();
    uint32_t* earlier = all + shares.words;
    const int quads = shares.words / 4;
#pragma unroll 1
    for (int i = threadIdx.x; i < quads * shares.slices; i += kDispatchThreads) {
      sum_slice(shares, i % quads, i / quads, all, earlier);
    }
    __syncthreads();
#pragma unroll 1
    for (int expert = threadIdx.x; expert < params.source.batches(); expert += kDispatchThreads) {
      totals[expert] = shares.count_in(all, expert);
      cursors[expert] = shares.count_in(earlier, expert);
    }
    __syncthreads();
  }

  // The first warp walks the slots in order, and calls place(slot, expert, row or -1), which may
  // overwrite experts[slot].
  template <class Place>
  void place_in_order(const int32_t* experts, Place place) const {
    if (warp_index() != 0) return;
    const auto expert_of = [&](int64_t slot) { return slot < end ? experts[slot] : -1; };
    int next = expert_of(begin + lane_index());
#pragma unroll 1
    for (int64_t first = begin; first < end; first += kWarpLanes) {
      const int64_t slot = first + lane_index();
      const int expert = next;
      next = expert_of(slot + kWarpLanes);
      const unsigned same = __match_any_sync(kAllLanes, expert);
      const int row = expert < 0 ? -1 : cursors[expert] + __popc(same & earlier_lanes());
      __syncwarp();
      if (expert >= 0 && same >> lane_index() == 1) cursors[expert] = row + 1;
      if (slot < end) place(slot, expert, row);
      __syncwarp();
    }
  }

  // Adds four words of every shares.slices-th share, a batch of loads at a time.
  static void sum_slice(const Shares& shares, int quad, int first, uint32_t* all,
                        uint32_t* earlier) {
    constexpr int kBatch = 4;

    uint32_t sums[4] = {};
    uint32_t earlier_sums[4] = {};
#pragma unroll 1
    for (; first < shares.count; first += kBatch * shares.slices) {
      uint32_t words[kBatch][4];
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
        const unsigned share = at_most(first + i * shares.slices, shares.count - 1);
        load_words<false>(words[i], shares.counts + (share * shares.words + quad * 4));
      }
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
        const unsigned share = first + i * shares.slices;
#pragma unroll
        for (int j = 0; j < 4; ++j) {
          if (share < static_cast<unsigned>(shares.count)) sums[j] += words[i][j];
          if (share < blockIdx.x) earlier_sums[j] += words[i][j];
        }
      }
    }
#pragma unroll
    for (int j = 0; j < 4; ++j) {
      atomicAdd(&all[quad * 4 + j], sums[j]);
      atomicAdd(&earlier[quad * 4 + j], earlier_sums[j]);
    }
  }
};

// The tokens are quantised beside both launches: by this one's spare blocks, or by the next kernel,
// which it releases at once or as soon as the first has ended.
template <class Tokens>
__global__ void __launch_bounds__(kDispatchThreads, 2)
    place_slots_kernel(const __grid_constant__ ManyTokensParams params) {
  if (!params.releases_late) release_successor();
  const int shares = params.shares.count;
  if (static_cast<int>(blockIdx.x) >= shares) {
    prepare_early_reads();
    return Tokens::run(params.tokens, params.source.tokens, blockIdx.x - shares,
                       gridDim.x - shares);
  }
  const SortedRows& out = params.out;
  const Share share(params);
  const auto load_slot = [&](int64_t slot) {
    return slot < share.end ? Slot{out.slot_to_row[slot], out.slot_weights[slot]} : Slot{};
  };
  wait_for_predecessor();
  release_successor();
  Slot next = load_slot(share.begin + threadIdx.x);
  share.sum_counts(params);
  const Offsets totals =
      scan_experts(share.totals, params.source.batches(), out.token_tile,
                   [&](int expert, int rows, Offsets before) {
                     share.cursors[expert] += before.rows;
                     write_tiles(out.tiles.entries + before.tiles, expert, before.rows, rows,
                                 out.token_tile, blockIdx.x, shares);
                   });
  __syncthreads();
  if (params.in_order) {
    share.place_in_order(out.slot_to_row, [&](int64_t slot, int expert, int row) {
      place_slot(out, slot, params.source.token_of(slot), {expert, out.slot_weights[slot]}, row);
    });
  } else {
#pragma unroll 1
    for (int64_t slot = share.begin + threadIdx.x; slot < share.end; slot += kDispatchThreads) {
      const Slot own = next;
      next = load_slot(slot + kDispatchThreads);
      const int row = own.expert < 0 ? -1 : atomicAdd(&share.cursors[own.expert], 1);
      place_slot(out, slot, params.source.token_of(slot), own, row);
    }
  }
  close_rows(out, totals, grid_thread(), shares * kDispatchThreads);
}

}  // namespace narrowmm::stages
