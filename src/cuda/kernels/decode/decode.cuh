// A whole layer for a few tokens, in two kernels that do little but stream weights.
//
// The first shares out the chosen experts' gate and up rows. In the second, a block takes the same
// few rows of every chosen expert's down matrix, so the weighted sum is its own. It fills its rings
// while the first still runs: two blocks fit an SM. No block waits for one of its own kernel.
#pragma once

#include "cuda/kernels/decode/results.cuh"

namespace narrowmm::stages::decode {

// Brings the arguments, and what routing will read, close while the previous kernel still runs.
inline void warm_up(const Params& params, int warp) {
  constexpr int kLineBytes = 64;
#pragma unroll 1
  for (int line = warp; line * kLineBytes < sizeof(Params); line += block_warps()) {
    slot_table().uses[line].place = reinterpret_cast<const int*>(&params)[line * kLineBytes / 4];
  }
  if (blockIdx.x == 0) prefetch_routing(params.source, warp);
  clear_keys();
  __syncthreads();
}

template <class V, class Slots, int kActivation>
__global__ void __launch_bounds__(V::kThreads, 2)
    gate_up_kernel(const __grid_constant__ Params params) {
  const int warp = uniform_warp();
  if (blockIdx.x == gridDim.x - 1 && warp < params.source.tokens) {
    prefetch_values(static_cast<const char*>(params.vectors) + warp * params.vector_stride_bytes,
                    V::kInput, params.columns);
  }
  warm_up(params, warp);
  wait_for_predecessor();

  Slots::prepare(params);
  Vectors<V, true> vectors(params);
  if (params.holds_all_tokens) vectors.load_all_tokens(warp);
  route_into_groups<Slots>(params, [](Slot slot) { return slot.weight; });
  const Share share = Share::of_all_rows(params);
  auto window = Window<V>::from(params, share, share.begin);
  // An SM's loads return in order, so nothing else may queue behind a whole ring.
  vectors.cover(share, window, warp);
  Ring<V> ring(params, share, window, warp);
  ring.fill(1);
  load_row_factors(params, share, window, [&] { ring.fill(V::kDepth - 1); });
  // Sooner, the second kernel would delay these first loads. Later, some blocks here could end
  // first, and two of its blocks would share their SM.
  release_successor();

  while (window.items() > 0) {
    __syncthreads();
    multiply_window(params, share, window, warp, ring, vectors);
    __syncthreads();
    finish_rows(params, share, window, params.scale_on_input);
    __syncthreads();
    store_activated<V, static_cast<ActivationKind>(kActivation)>(params, share, window);
    window = Window<V>::from(params, share, window.end);
    vectors.cover(share, window, warp);
    load_row_factors(params, share, window, [] {});
  }
}

template <class V, class Slots>
__global__ void __launch_bounds__(V::kThreads, 2)
    down_kernel(const __grid_constant__ Params params) {
  const int warp = uniform_warp();
  // The first kernel has waited for whatever wrote the logits. The fence drops older copies in L1.
  __threadfence();
  warm_up(params, warp);
  Slots::prepare(params);
  route_into_groups<Slots>(params, [&](Slot slot) { return output_factor(params, slot); });
  const Share share = Share::of_same_rows(params);
  auto window = Window<V>::from(params, share, share.begin);
  Ring<V> ring(params, share, window, warp);
  load_row_factors(params, share, window, [&] { ring.fill(V::kDepth); });

  wait_for_predecessor();
  release_successor();
  Vectors<V, false> vectors(params);
  vectors.cover(share, window, warp);
  do {
    __syncthreads();
    multiply_window(params, share, window, warp, ring, vectors);
    __syncthreads();
    finish_rows(params, share, window, false);
    __syncthreads();
    add_to_totals(params, share, window);
    window = Window<V>::from(params, share, window.end);
    vectors.cover(share, window, warp);
    load_row_factors(params, share, window, [] {});
  } while (window.items() > 0);
}

}  // namespace narrowmm::stages::decode
