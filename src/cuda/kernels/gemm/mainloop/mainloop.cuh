// A math warp's walk along a tile's columns, with the sums kept in the tensor cores.
#pragma once

#include "cuda/kernels/gemm/mainloop/rescaling.cuh"
#include "cuda/kernels/gemm/ring.cuh"
#include "cuda/kernels/gemm/schedule/schedule.cuh"
#include "cuda/kernels/ptx/mma.cuh"

namespace narrowmm {

template <class G>
struct Sums {
  float slabs[G::kSlabs][G::kTokens / 2] = {};
};

// The index of the narrowest MMA width that holds `tokens`.
template <class G, int kIndex = 1>
int width_index(int tokens) {
  if constexpr (kIndex == G::kGeometry.width_count) {
    return 0;
  } else {
    constexpr int kWidth = G::kGeometry.widths[kIndex];
    return (tokens <= kWidth) + width_index<G, kIndex + 1>(tokens);
  }
}

// Starts a slab's MMAs at one of the widths.
template <class G, int kIndex>
struct FittedMmas {
  void operator()(float* sums, const Fragments& weights, uint32_t tokens) const {
    ptx::start_mmas<G::kElement, G::kSparse, G::kGeometry.widths[kIndex], true>(sums, weights,
                                                                                tokens);
  }
};

// Gives `use` the FittedMmas of `index`. It is found bit by bit: three tests that the compiler can
// make once for the whole tile.
template <class G, int kBit = 4, int kIndex = 0, class Use>
__forceinline__ void with_width(int index, Use use) {
  if constexpr (kBit == 0) {
    use(FittedMmas<G, kIndex>());
  } else {
    if constexpr (kIndex + kBit < G::kGeometry.width_count) {
      if (index & kBit) return with_width<G, kBit / 2, kIndex + kBit>(index, use);
    }
    with_width<G, kBit / 2, kIndex>(index, use);
  }
}

// By wgmma. While one slab's weights multiply, the next one's are decoded and the codes after those
// are fetched. `start` starts a slab's MMAs.
template <class G, class Reader, class Start>
__forceinline__ void walk_slabs(Sums<G>& sums, Stage<G>& stage, const Reader& weights,
                                ChunkRange<G> range, Fragments (&fragments)[2], Start start) {
  // The two sets of fragments alternate, so a lap of the loop takes an even number of them.
  constexpr int kLap = G::kChunks * G::kSlabs % 2 == 0 ? G::kChunks : 2 * G::kChunks;
  // Narrow MMAs are short, and memory is the limit: better to wait for them than to hold a stage.
  constexpr bool kReleaseAtOnce = G::kTokens <= 32;
  constexpr bool kLookAhead = !kReleaseAtOnce && G::kKind.source == WeightSource::kPacked &&
                              G::kStages > (G::kChunks * G::kSlabs < 4 ? 3 : 2);
  constexpr int kFixed = G::kGeometry.fixed_width;
  typename Reader::Codes codes;
  Rescaling<G> rescaling;
  const auto enter = [&](const Stage<G>& next, int first_chunk, bool known_full = false) {
    next.wait_full(known_full);
    codes = weights.fetch(next, first_chunk, 0, 0);
  };
  if (kLookAhead) enter(stage, range.begin);
#pragma unroll 1
  for (int lap = range.begin;; lap += kLap) {
#pragma unroll
    for (int i = 0; i < kLap * G::kSlabs; ++i) {
      const int slab = i % G::kSlabs;
      const int chunk = i / G::kSlabs % G::kChunks;
      const int position = lap + i / G::kSlabs;
      const bool ends_tile = slab + 1 == G::kSlabs && position + 1 == range.end;
      const bool ends_stage = slab + 1 == G::kSlabs && chunk + 1 == G::kChunks;

      if (!kLookAhead && chunk == 0 && slab == 0) enter(stage, position);
      Stage<G> next = stage;
      next.advance();
      const bool next_is_full = kLookAhead && ends_stage && next.is_full();
      if (slab == 0) rescaling.prepare(weights, stage, position - chunk, chunk);
      weights.decode(fragments[i % 2], codes, slab);
      if (!ends_stage) {
        codes = weights.fetch(stage, position - chunk, chunk + (slab + 1) / G::kSlabs,
                              (slab + 1) % G::kSlabs);
      } else if (kLookAhead && !ends_tile) {
        enter(next, position + 1, next_is_full);
      }
      if (slab == 0) rescaling.apply(sums.slabs, stage, chunk);
      const uint32_t operand = stage.operand(chunk * G::kTokens);
      if constexpr (kFixed != 0) {
        ptx::start_mmas<G::kElement, G::kSparse, kFixed, true>(sums.slabs[slab], fragments[i % 2],
                                                               operand);
      }
      start(sums.slabs[slab] + kFixed / 2, fragments[i % 2], operand + kFixed * ptx::kOperandStep);
      ptx::wait_for_mmas<kFixed == 0 ? 1 : 2>();
      if (!kReleaseAtOnce && chunk == 0 && slab == 0)
        stage.release_previous(position != range.begin);

      if (ends_tile) {
        ptx::wait_for_mmas<0>();
#pragma unroll
        for (auto& slab_sums : sums.slabs) ptx::pin_sums<G::kTokens / 2>(slab_sums);
        rescaling.finish(sums.slabs, stage);
        stage.release();
        stage.advance();
        return;
      }
      if (ends_stage) {
        if (kReleaseAtOnce) {
          ptx::wait_for_mmas<0>();
          stage.release();
        }
        stage.advance();
      }
    }
  }
}

template <class G, class Reader>
__forceinline__ void accumulate_by_warpgroup(Sums<G>& sums, Stage<G>& stage, const Reader& weights,
                                             ChunkRange<G> range, int tokens) {
  const int width = __shfl_sync(~0U, width_index<G>(tokens - G::kGeometry.fixed_width), 0);
  Fragments fragments[2] = {};
  if constexpr (G::kGeometry.loop_for_each_width) {
    with_width<G>(
        width, [&](auto start) __attribute__((always_inline)) {
          walk_slabs(sums, stage, weights, range, fragments, start);
        });
    // A loop first waits for the second set before it has written it, so ptxas reserves each loop's
    // for the whole kernel, runs out of registers, and serialises the MMAs. This makes them one
    // set.
    fragments[1].seem_used(width);
  } else {
    walk_slabs(sums, stage, weights, range, fragments, [width](auto&&... operands) {
      with_width<G>(width, [&](auto start) { start(operands...); });
    });
  }
}

// By mma.sync, which needs no fixed width: it stops after the last run that has tokens.
template <class G, class Reader>
void accumulate_by_warp(Sums<G>& sums, Stage<G>& stage, const Reader& weights, ChunkRange<G> range,
                        int tokens) {
  constexpr int kRun = G::kTokens % 16 != 0 ? 8 : G::kTokens % 32 == 0 && G::kTokens > 32 ? 32 : 16;
  const auto multiply = [&](int first, int chunks) {
#pragma unroll
    for (int i = 0; i < G::kChunks * G::kSlabs; ++i) {
      const int chunk = i / G::kSlabs;
      const int slab = i % G::kSlabs;
      if (chunk > 0 && chunk >= chunks) break;
      Fragments fragments;
      weights.decode(fragments, weights.fetch(stage, first, chunk, slab), slab);
#pragma unroll
      for (int token = 0; token < G::kTokens; token += kRun) {
        if (token > 0 && token >= tokens) break;
        ptx::warp_mmas<G::kElement, kRun, true, 0, 4, G::kGeometry.in_words>(
            sums.slabs[slab] + token / 2, fragments,
            stage.tokens() + (chunk * G::kTokens + token) * kChunkBytes);
      }
    }
  };
#pragma unroll 1
  for (int first = range.begin; first < range.end; first += G::kChunks) {
    stage.wait_full();
    // Without a branch between them, a narrow tile's chunks overlap.
    if (G::kTokens == kRun && first + G::kChunks <= range.end) {
      multiply(first, G::kChunks);
    } else {
      multiply(first, min(range.end - first, G::kChunks - (G::kTokens == kRun)));
    }
    stage.release();
    stage.advance();
  }
}

}  // namespace narrowmm
