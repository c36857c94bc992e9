// The one GEMM kernel: persistent, with warps that load and warps that multiply.
//
// Weights are the MMA's A operand and pass through registers, where any format can be decoded.
// Tokens are its N dimension, so a tile can be as narrow as 8 tokens. A flipped tile, for many
// tokens in block-scaled FP8, has them the other way round.
#pragma once

#include "cuda/kernels/gemm/epilogue/epilogue.cuh"
#include "cuda/kernels/gemm/epilogue/flipped.cuh"
#include "cuda/kernels/gemm/epilogue/tail.cuh"
#include "cuda/kernels/gemm/mainloop/lopsided.cuh"
#include "cuda/kernels/gemm/mainloop/mainloop.cuh"
#include "cuda/kernels/gemm/mainloop/promoting.cuh"
#include "cuda/kernels/gemm/mainloop/small_blocks.cuh"
#include "cuda/kernels/gemm/schedule/dealer.cuh"
#include "cuda/kernels/gemm/schedule/handover.cuh"
#include "cuda/kernels/gemm/tokens.cuh"
#include "cuda/kernels/gemm/weights/packed.cuh"
#include "cuda/kernels/gemm/weights/spread_rows.cuh"
#include "cuda/kernels/gemm/weights/strided.cuh"
#include "cuda/kernels/ptx/dependent_launch.cuh"

namespace narrowmm {

// Keeps DRAM busy while the previous kernel drains, or while the route is read. Weights that are
// known to be ready go into the ring, and the rest into L2, which is harmless even if they are
// still being written. Returns how many stages now hold their weights.
template <class G, class Source>
int fetch_early(const GemmParams& params, Hand tiles, Stage<G> stage) {
  const ChunkRange<G> range(params);
  const bool ready = params.weights_ready || params.tiles.entries != nullptr;
  int room = ready ? G::kStages : 0;
  int loaded = 0;
  for (int left = params.early_stages; left > 0 && !tiles.done(); tiles.advance()) {
    const typename Source::Loader weights(params, tiles.work());
#pragma unroll 1
    for (int chunk = range.begin; chunk < range.end && left > 0; chunk += G::kChunks, --left) {
      if (loaded < room) {
        stage.wait_empty();
        weights.load(stage, chunk);
        stage.advance();
        ++loaded;
      } else {
        weights.prefetch(chunk);
      }
    }
    if (G::kSplit > 1) room = 0;  // the ring will hold this tile's partial sums
  }
  return loaded;
}

template <class G, class Source>
void load_hand(const GemmParams& params, Hand tiles, Stage<G>& stage, int preloaded) {
  const ChunkRange<G> range(params);
  for (; !tiles.done(); tiles.advance()) {
    const Work work = tiles.work();
    const typename Source::Loader weights(params, work);
    TokenLoader<G> tokens(params, work, range.begin);
    if constexpr (G::kGeometry.rounds) RowBytes<G>::load(params, work, stage);
#pragma unroll 1
    for (int chunk = range.begin; chunk < range.end; chunk += G::kChunks, stage.advance()) {
      stage.wait_empty();
      if (preloaded > 0) {
        --preloaded;
      } else {
        weights.load(stage, chunk);
      }
      tokens.load(stage, chunk);
    }
    if constexpr (G::kSplit > 1) SplitSums<G>::stand_by();
  }
}

template <class G, class Source>
void load_tiles(const GemmParams& params) {
  const bool takes_handover = NARROWMM_HOPPER && params.awaited_arrivals != 0;
  if (takes_handover) release_successor();
  if (!params.weights_ready && params.tiles.entries != nullptr) wait_for_predecessor();
  Dealer<G> dealer(params);
  Stage<G> stage;
  for (Hand tiles = dealer.deal(); !tiles.done(); tiles = dealer.deal()) {
    int preloaded = 0;
    if constexpr (NARROWMM_HOPPER) {
      if (dealer.is_first_hand() || (takes_handover && !rows_have_arrived(params, tiles))) {
        preloaded = fetch_early<G, Source>(params, tiles, stage);
        if (takes_handover) {
          wait_for_rows(params, tiles);
        } else {
          wait_for_predecessor();
        }
        if (!params.release_late) release_successor();
      }
    }
    load_hand<G, Source>(params, tiles, stage, preloaded);
    dealer.finish();
  }
  wait_for_predecessor();
  release_successor();
  ptx::wait_for_copies();
  if constexpr (G::kPaired) stage.wait_for_partner();
}

template <class G, class Source>
void multiply_tile(const GemmParams& params, const Work& work, Stage<G>& stage) {
  const ChunkRange<G> range(params);
  const Epilogue<G, Source> epilogue(params, work);
  const SpreadRows<G> spread_rows(params, work);
  if constexpr (G::kGeometry.rounds) stage.wait_landed();
  const typename Source::Reader weights(params, work, stage);
  Sums<G> sums;
  if constexpr (G::kGeometry.promotes) {
    accumulate_promoting(sums, stage, weights, range, work.tokens);
  } else if constexpr (G::kGeometry.warp_mma) {
    accumulate_by_warp(sums, stage, weights, range, work.tokens);
  } else if constexpr (!G::kGeometry.checks_balance) {
    accumulate_by_warpgroup(sums, stage, weights, range, work.tokens);
  } else if (LopsidedRows<G>::are_in_tile(stage)) {
    LopsidedRows<G>::accumulate(sums, stage, weights, range);
  } else {
    accumulate_by_warpgroup(sums, stage, weights, range, work.tokens);
  }
  spread_rows.mend(sums, params, work);
  epilogue.finish(sums);
}

// The work is read again after the main loop, which has no registers to keep it.
template <class G>
void multiply_flipped_tile(const GemmParams& params, const Hand& tiles, Stage<G>& stage) {
  const Work work = tiles.work();
  const int warpgroup = __shfl_sync(~0U, Thread().warp / 4, 0);
  if (warpgroup * kFlippedWarpgroupTokens >= work.tokens) return pass_stages(stage, params.chunks);
  const BatchNumbers numbers(params, work.batch);
  const RowTargets<G> targets(params, work);
  FlippedSums sums;
  TailSums<G> tail;
  const bool has_tail = work.tokens > kFlippedTokens;
  if constexpr (G::kSlabs == 1) {
    accumulate_one_block(sums, stage, params.chunks, warpgroup);
  } else if constexpr (G::kGeometry.chunk_scales > 1) {
    accumulate_small_blocks(sums, tail, stage, params.chunks, warpgroup, has_tail);
  } else {
    accumulate_flipped(sums, tail, stage, params.chunks, warpgroup, has_tail);
  }
  const Work again = tiles.work();
  const TailEpilogue<G> tail_epilogue(params, again, numbers);
  FlippedEpilogue<G>(params, again, numbers, targets).finish(sums);
  if constexpr (G::kTailTokens != 0) tail_epilogue.finish(tail);
}

template <class G, class Source>
void multiply_tiles(const GemmParams& params) {
  if (params.awaited_arrivals == 0) wait_for_predecessor();
  Mailbox<G> mailbox;
  Stage<G> stage;
  for (Hand tiles = mailbox.collect(); !tiles.done(); tiles = mailbox.collect()) {
    // The tokens' scales are handed over with them, and only the loading warps wait for that.
    if (G::kKind.token_row_scales && params.awaited_arrivals != 0) stage.wait_full();
    do {
      if constexpr (G::kTile.flipped) {
        multiply_flipped_tile(params, tiles, stage);
      } else {
        multiply_tile<G, Source>(params, tiles.work(), stage);
      }
      tiles.advance();
    } while (!tiles.done());
    if (NARROWMM_HOPPER && params.announces_rows) announce_rows<G>(params, mailbox.hand());
    mailbox.finish();
  }
}

template <class G, class Source>
void run_gemm(const GemmParams& params) {
  // Wide tiles need the registers that the loading warpgroup does not.
  constexpr bool kMoveRegisters = G::kGeometry.math_registers != G::kGeometry.loader_registers;
  const bool is_loader = __shfl_sync(~0U, threadIdx.x >= G::kMathThreads, 0);
  if (is_loader) Source::prefetch_descriptors(params);
  Mailbox<G>::set_up();
  Stage<G>::set_up_ring();
  if (is_loader) {
    if constexpr (kMoveRegisters) ptx::shrink_registers<G::kGeometry.loader_registers>();
    load_tiles<G, Source>(params);
  } else {
    if constexpr (kMoveRegisters) ptx::grow_registers<G::kGeometry.math_registers>();
    multiply_tiles<G, Source>(params);
  }
}

template <GemmKind kKind, TileConfig kTile>
__global__ void __launch_bounds__(GemmGeometry(kKind, kTile).threads,
                                  GemmGeometry(kKind, kTile).resident_blocks)
    gemm_kernel(const __grid_constant__ GemmParams params) {
  using G = GemmTraits<kKind, kTile>;
  if constexpr (kKind.source == WeightSource::kPacked) {
    run_gemm<G, PackedWeights<G>>(params);
  } else {
    run_gemm<G, StridedWeights<G>>(params);
  }
}

}  // namespace narrowmm
