// A math warp's walk along a tile's columns.
#pragma once

#include "cuda/kernels/gemm_ring.cuh"
#include "cuda/kernels/gemm_schedule.cuh"
#include "cuda/kernels/ptx_mma.cuh"

namespace narrowmm {

template <class G, int kWidth>
struct Sums {
  float slabs[G::kSlabs][kWidth / 2] = {};
};

// The sums stay in the tensor cores. The next slab's weights are decoded while this one's multiply.
//
// No MMA is in flight when the loop repeats. Another warpgroup fills the short gap, and ptxas would
// otherwise reserve each width's fragments for the whole kernel.
template <class G, int kWidth, class Reader>
void accumulate(Sums<G, kWidth>& sums, Stage<G>& stage, const Reader& weights,
                ChunkRange<G> range) {
  // The two sets of fragments alternate, so a lap of the loop takes an even number of them.
  constexpr int kLap = G::kChunks * G::kSlabs % 2 == 0 ? G::kChunks : 2 * G::kChunks;
  // Narrow tiles wait for memory, and must not hold a stage while they wait for the next.
  constexpr bool kLookAhead = G::kTokens > 64 && NARROWMM_HOPPER;
  const auto finish_stage = [&] {
    ptx::wait_for_mmas<0>();
    stage.release();
    stage.advance();
  };
  Fragments fragments[2];
  stage.wait_full();
  weights.read(fragments[0], stage, range.begin, 0, 0);
#pragma unroll 1
  for (int lap = range.begin;; lap += kLap) {
#pragma unroll
    for (int i = 0; i < kLap * G::kSlabs; ++i) {
      const int slab = i % G::kSlabs;
      const int chunk = i / G::kSlabs % G::kChunks;
      const int position = lap + i / G::kSlabs;
      Fragments& next = fragments[(i + 1) % 2];
      ptx::start_mmas<G::kElement, G::kSparse, kWidth, true>(
          sums.slabs[slab], fragments[i % 2], stage.tokens() + chunk * G::kTokens * kChunkBytes);
      ptx::wait_for_mmas<1>();
      if (slab + 1 < G::kSlabs) {
        weights.read(next, stage, position - chunk, chunk, slab + 1);
      } else if (position + 1 == range.end) {
        finish_stage();
#pragma unroll
        for (auto& slab_sums : sums.slabs) ptx::pin_sums<kWidth / 2>(slab_sums);
        return;
      } else if (chunk + 1 < G::kChunks) {
        weights.read(next, stage, position - chunk, chunk + 1, 0);
      } else {
        Stage<G> following = stage;
        following.advance();
        if (!kLookAhead) finish_stage();
        following.wait_full();
        weights.read(next, following, position + 1, 0, 0);
        if (kLookAhead) finish_stage();
      }
    }
  }
}

// Multiplies MMAs [kFirst, kLast) of a chunk by kWidth tokens from `token`, and adds the result to
// the sums under its scales. Other warpgroups use the tensor cores meanwhile.
template <class G, int kWidth, int kFirst, int kLast, class Reader>
void promote(float* sums, const Fragments& fragments, const Stage<G>& stage, const Reader& weights,
             int first_chunk, int chunk, int slab, int token) {
  float part[kWidth / 2];
  const int position = chunk * G::kTokens + token;
  ptx::start_mmas<G::kElement, G::kSparse, kWidth, false, kFirst, kLast>(
      part, fragments, stage.tokens() + position * kChunkBytes);
  float row_scales[2] = {1, 1};
  if constexpr (G::kGeometry.scales_after_mma) {
    const int column = (4 * chunk + kFirst) * G::kGeometry.chunk_columns / 4;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      row_scales[half] = weights.scale(stage, first_chunk, slab, half, column);
    }
  }
  ptx::wait_for_mmas<0>();
  ptx::pin_sums<kWidth / 2>(part);
#pragma unroll
  for (int group = 0; group < kWidth / 8; ++group) {
    float2 token_scales{1, 1};
    if constexpr (G::kKind.token_group_scales) {
      const uint2 bits =
          ptx::load_shared8(stage.token_scales() + (position + group * 8 + lane() % 4 * 2) * 4);
      token_scales = {__uint_as_float(bits.x), __uint_as_float(bits.y)};
    }
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const float scale = row_scales[i / 2] * (i % 2 == 0 ? token_scales.x : token_scales.y);
      sums[token / 2 + 4 * group + i] += part[4 * group + i] * scale;
    }
  }
}

// Each chunk's sums leave the tensor cores, which keep only 14 bits of FP8 sums and cannot scale.
template <class G, int kWidth, class Reader>
void accumulate_promoting(Sums<G, kWidth>& sums, Stage<G>& stage, const Reader& weights,
                          ChunkRange<G> range) {
  // Two slabs of wide sums leave registers for the partial sums of only half the tokens.
  constexpr int kPart = G::kSlabs * kWidth > 192 ? kWidth / 2 : kWidth;
  constexpr bool kTwoScales = G::kGeometry.scales_after_mma && G::kKind.group_size == 32;
#pragma unroll 1
  for (int first = range.begin; first < range.end; first += G::kChunks) {
    stage.wait_full();
#pragma unroll
    for (int chunk = 0; chunk < G::kChunks; ++chunk) {
      if (chunk > 0 && first + chunk >= range.end) break;
#pragma unroll
      for (int slab = 0; slab < G::kSlabs; ++slab) {
        Fragments fragments;
        weights.read(fragments, stage, first, chunk, slab);
#pragma unroll
        for (int token = 0; token < kWidth; token += kPart) {
          promote<G, kPart, 0, kTwoScales ? 2 : 4>(sums.slabs[slab], fragments, stage, weights, first,
                                                   chunk, slab, token);
          if constexpr (kTwoScales) {
            promote<G, kPart, 2, 4>(sums.slabs[slab], fragments, stage, weights, first, chunk, slab, token);
          }
        }
      }
    }
    stage.release();
    stage.advance();
  }
}

}  // namespace narrowmm
