// Routes and sorts any number of tokens in two launches, with a block for each share of the tokens.
//
// The first counts each share's slots per expert. In the second, every block sums those counts for
// itself, and so knows where its own slots go without waiting for another block.
#pragma once

#include "cuda/kernels/slots.cuh"
#include "cuda/kernels/sorted_rows.cuh"

namespace narrowmm::stages {

// Dynamic shared memory: shares.stride counts.
template <class Slots>
__global__ void __launch_bounds__(kDispatchThreads, 1)
    count_slots_kernel(const __grid_constant__ ManyTokensParams params) {
  const Shares& shares = params.shares;
  int32_t* counts = dynamic_shared<int32_t>();

#pragma unroll 1
  for (int i = threadIdx.x; i < shares.stride; i += kDispatchThreads) counts[i] = 0;
  __syncthreads();
  wait_for_predecessor();
  release_successor();
  for_each_local_slot<Slots>(params.source, blockIdx.x, shares.tokens, [&](int slot, Slot chosen) {
    params.out.slot_to_row[slot] = chosen.expert;
    if (params.out.slot_weights) params.out.slot_weights[slot] = chosen.weight;
    if (chosen.expert >= 0) atomicAdd(&counts[chosen.expert], 1);
  });
  __syncthreads();

#pragma unroll 1
  for (int i = threadIdx.x; i < shares.stride; i += kDispatchThreads) {
    shares.counts[int64_t{blockIdx.x} * shares.stride + i] = counts[i];
  }
}

// What a block of the second launch knows. Dynamic shared memory: twice shares.stride counts.
struct Share {
  int32_t* totals;   // each expert's slots
  int32_t* cursors;  // those in earlier shares
  int64_t begin;     // this share's slots
  int64_t end;

  // Waits for the first launch.
  explicit Share(const ManyTokensParams& params)
      : totals(dynamic_shared<int32_t>()), cursors(totals + params.shares.stride) {
    const Shares& shares = params.shares;
    const int slots_per_token = params.source.slots_per_token();
    const int64_t share_slots = int64_t{shares.tokens} * slots_per_token;
    begin = blockIdx.x * share_slots;
    end = at_most(begin + share_slots, int64_t{params.source.tokens} * slots_per_token);
    for (int i = threadIdx.x; i < 2 * shares.stride; i += kDispatchThreads) totals[i] = 0;
    __syncthreads();

    // A thread sums four experts over every `slices`-th share.
    const int quads = shares.stride / 4;
    const int slices = clamped(kDispatchThreads / quads, 1, 16);
    wait_for_predecessor();
    for (int i = threadIdx.x; i < quads * slices; i += kDispatchThreads) {
      const int4* column = reinterpret_cast<const int4*>(shares.counts) + i % quads;
      int total[4] = {};
      int earlier[4] = {};
#pragma unroll 8
      for (int share = i / quads; share < static_cast<int>(gridDim.x); share += slices) {
        const int4 vector = column[share * quads];
        const int counts[4] = {vector.x, vector.y, vector.z, vector.w};
#pragma unroll
        for (int j = 0; j < 4; ++j) {
          total[j] += counts[j];
          if (share < static_cast<int>(blockIdx.x)) earlier[j] += counts[j];
        }
      }
#pragma unroll
      for (int j = 0; j < 4; ++j) {
        atomicAdd(&totals[i % quads * 4 + j], total[j]);
        atomicAdd(&cursors[i % quads * 4 + j], earlier[j]);
      }
    }
    __syncthreads();
  }
};

// It releases at once, so that the tokens can be quantised beside both launches.
template <int kThreads>
__global__ void __launch_bounds__(kThreads)
    place_slots_kernel(const __grid_constant__ ManyTokensParams params) {
  release_successor();
  const SortedRows& out = params.out;
  const Share share(params);
  const Offsets totals =
      scan_experts(share.totals, params.source.batches(), out.token_tile,
                   [&](int expert, int rows, Offsets before) {
                     share.cursors[expert] += before.rows;
                     write_tiles(out.tiles.entries + before.tiles, expert, before.rows, rows,
                                 out.token_tile, blockIdx.x, gridDim.x);
                   });
  __syncthreads();
  for (int64_t slot = share.begin + threadIdx.x; slot < share.end; slot += kThreads) {
    const Slot own{out.slot_to_row[slot], out.slot_weights[slot]};
    const int row = own.expert < 0 ? -1 : atomicAdd(&share.cursors[own.expert], 1);
    place_slot(out, slot, params.source.token_of(slot), own, row);
  }
  close_rows(out, totals, grid_thread(), grid_threads());
}

}  // namespace narrowmm::stages
