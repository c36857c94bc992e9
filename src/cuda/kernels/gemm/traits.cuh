// A GEMM variant as compile-time constants, and which thread holds which weight row.
#pragma once

#include "cuda/kernels/gemm/params.h"
#include "cuda/kernels/gemm/variant.h"

namespace narrowmm {

// Reads the thread's index anew. Otherwise the compiler computes everything that depends on it
// once, before the first tile, and holds the results in registers that the sums need.
struct Thread {
  Thread() {
    uint32_t index;
    asm volatile("mov.u32 %0, %%tid.x;" : "=r"(index));
    warp = index / 32;
    lane = index % 32;
  }

  uint32_t warp;
  uint32_t lane;
};

template <GemmKind kKindValue, TileConfig kTileValue>
struct GemmTraits {
  static constexpr GemmKind kKind = kKindValue;
  static constexpr TileConfig kTile = kTileValue;
  static constexpr GemmGeometry kGeometry{kKindValue, kTileValue};
  using Weights = formats::TraitOf<kKindValue.weights>;

  static constexpr Format kElement = kKind.element;
  static constexpr bool kGated = formats::ActivationOf<kKindValue.activation>::kGated;
  static constexpr bool kSparse = kKind.source == WeightSource::kSparse;
  static constexpr int kTokens = kTile.tokens;
  static constexpr int kTailTokens = kTile.tail_tokens();
  static constexpr int kSlabs = kTile.slabs;
  static constexpr int kChunks = kTile.chunks;
  static constexpr int kStages = kTile.stages;
  static constexpr int kSplit = kTile.split;
  static constexpr bool kPaired = kTile.paired;
  static constexpr int kRows = kGeometry.rows;
  static constexpr int kChannels = kGeometry.channels;
  static constexpr int kMathThreads = kGeometry.math_threads;
  static constexpr int kLoaderThreads = kGeometry.loader_threads;
  static constexpr int kLoaderWarps = kLoaderThreads / 32;
  static constexpr bool kLoadersWriteRatios = kKind.token_group_scales && kGeometry.rescales;

  // A gated tile has its gate rows first, then its up rows. In each slab a thread holds two rows,
  // its `halves`: a gate row and its up row, or two rows 8 apart. A warp's channels are adjacent.
  static constexpr int kWarpChannels = (kGated ? 8 : 16) * kSlabs;
  static constexpr int row_step(int slab, int half) {
    return kGated ? half * kChannels + slab * 8 : slab * 16 + half * 8;
  }
  static int first_row(Thread thread, int line) { return thread.warp * kWarpChannels + line; }
  static constexpr int projection_of(uint32_t row) { return kGated ? row / kChannels : 0; }
};

inline int lane() { return threadIdx.x % 32; }

// The block's shared memory, on a border of the 128-byte swizzle's period.
inline uint32_t shared_base() {
  extern __shared__ __align__(1024) uint8_t shared_memory[];
  return static_cast<uint32_t>(__cvta_generic_to_shared(shared_memory));
}

}  // namespace narrowmm
