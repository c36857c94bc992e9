// The one GEMM kernel: persistent, with warps that load and warps that multiply.
//
// Weights are the MMA's A operand and pass through registers, where any format can be decoded.
// Tokens are its N dimension, so a tile can be as narrow as 8 tokens.
#pragma once

#include "cuda/kernels/dependent_launch.cuh"
#include "cuda/kernels/epilogue.cuh"
#include "cuda/kernels/gemm_tokens.cuh"
#include "cuda/kernels/mainloop.cuh"
#include "cuda/kernels/weights_packed.cuh"
#include "cuda/kernels/weights_strided.cuh"

namespace narrowmm {

// Keeps DRAM busy while the previous kernel drains, or while the route is read. Weights that are
// known to be `ready` go into the ring, and the rest into L2, which is harmless even if they are
// still being written. Returns how many stages now hold their weights.
template <class G, class Source>
int fetch_early(const GemmParams& params, TileSchedule<G> tiles, bool ready) {
  const ChunkRange<G> range(params);
  Stage<G> stage;
  int room = ready ? G::kStages : 0;
  int loaded = 0;
  for (int left = params.early_stages; left > 0 && !tiles.done(); tiles.advance()) {
    const typename Source::Loader weights(params, tiles.work());
#pragma unroll 1
    for (int chunk = range.begin; chunk < range.end && left > 0; chunk += G::kChunks, --left) {
      if (loaded < room) {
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
void load_tiles(const GemmParams& params, TileSchedule<G> tiles, int preloaded) {
  const ChunkRange<G> range(params);
  Stage<G> stage;
  while (!tiles.done()) {
    const Work work = tiles.work();
    tiles.advance();
    const typename Source::Loader weights(params, work);
    TokenLoader<G> tokens(params, work, range.begin);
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
    if (tiles.done()) release_successor();
    if constexpr (G::kSplit > 1) SplitSums<G>::stand_by();
  }
  ptx::wait_for_copies();
}

template <class G, class Source>
void multiply_tiles(const GemmParams& params, TileSchedule<G> tiles) {
  const ChunkRange<G> range(params);
  Stage<G> stage;
  while (!tiles.done()) {
    const Work work = tiles.work();
    const Epilogue<G, Source> epilogue(params, work);
    const typename Source::Reader weights(params, work);
    Sums<G> sums;
    if constexpr (G::kGeometry.promotes) {
      accumulate_promoting(sums, stage, weights, range, work.tokens);
    } else {
      accumulate(sums, stage, weights, range, work.tokens);
    }
    epilogue.finish(sums);
    tiles.advance();
  }
}

template <class G, class Source>
void run_gemm(const GemmParams& params) {
  // Wide tiles need the registers that the loading warpgroup does not.
  constexpr bool kMoveRegisters = G::kGeometry.math_registers != G::kGeometry.loader_registers;
  const bool is_loader = __shfl_sync(~0U, threadIdx.x >= G::kMathThreads, 0);
  if (is_loader) Source::prefetch_descriptors(params);
  Stage<G>::set_up_ring();

  const auto schedule = [&] {
    if (!params.weights_ready && params.tiles.entries != nullptr) wait_for_predecessor();
    return TileSchedule<G>(params);
  };

  if (is_loader) {
    if constexpr (kMoveRegisters) ptx::shrink_registers<G::kGeometry.loader_registers>();
    const TileSchedule<G> tiles = schedule();
    int preloaded = 0;
    if constexpr (NARROWMM_HOPPER)
      preloaded = fetch_early<G, Source>(params, tiles,
                                         params.weights_ready || params.tiles.entries != nullptr);
    wait_for_predecessor();
    if (!params.release_late) release_successor();
    load_tiles<G, Source>(params, tiles, preloaded);
  } else {
    if constexpr (kMoveRegisters) ptx::grow_registers<G::kGeometry.math_registers>();
    const TileSchedule<G> tiles = schedule();
    wait_for_predecessor();
    multiply_tiles<G, Source>(params, tiles);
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
