// A math warp's walk along a tile's columns.
#pragma once

#include "cuda/kernels/gemm_ring.cuh"
#include "cuda/kernels/gemm_schedule.cuh"
#include "cuda/kernels/ptx_mma.cuh"

namespace narrowmm {

template <class G>
struct Sums {
  float slabs[G::kSlabs][G::kTokens / 2] = {};
};

#if NARROWMM_HOPPER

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

// Finds the width bit by bit: three tests that the compiler can make once for the whole tile.
template <class G, int kBit = 4, int kIndex = 0>
void start_fitted_mmas(int index, float* sums, const Fragments& weights, uint64_t tokens) {
  if constexpr (kBit == 0) {
    ptx::start_mmas<G::kElement, G::kSparse, G::kGeometry.widths[kIndex], true>(sums, weights,
                                                                                tokens);
  } else {
    if constexpr (kIndex + kBit < G::kGeometry.width_count) {
      if (index & kBit)
        return start_fitted_mmas<G, kBit / 2, kIndex + kBit>(index, sums, weights, tokens);
    }
    start_fitted_mmas<G, kBit / 2, kIndex>(index, sums, weights, tokens);
  }
}

#else

// mma.sync needs no fixed width: it stops after the last run of tokens that has any.
template <class G>
int width_index(int tokens) {
  return tokens;
}

template <class G>
void start_fitted_mmas(int count, float* sums, const Fragments& weights, uint64_t tokens) {
  constexpr int kRun = G::kTokens % 16 != 0 ? 8 : G::kTokens % 32 == 0 && G::kTokens > 32 ? 32 : 16;
#pragma unroll
  for (int first = 0; first < G::kTokens; first += kRun) {
    if (first > 0 && first >= count) break;
    ptx::start_mmas<G::kElement, false, kRun, true>(sums + first / 2, weights,
                                                    tokens + first * ptx::kOperandStep);
  }
}

#endif

// The sums stay in the tensor cores. While one slab's weights multiply, the next one's are decoded
// and the codes after those are fetched.
template <class G, class Reader>
void accumulate(Sums<G>& sums, Stage<G>& stage, const Reader& weights, ChunkRange<G> range,
                int tokens) {
  // The two sets of fragments alternate, so a lap of the loop takes an even number of them.
  constexpr int kLap = G::kChunks * G::kSlabs % 2 == 0 ? G::kChunks : 2 * G::kChunks;
  // Narrow MMAs are short, and memory is the limit: better to wait for them than to hold a stage.
  constexpr bool kReleaseAtOnce = G::kTokens <= 32 || !NARROWMM_HOPPER;
  constexpr bool kLookAhead =
      !kReleaseAtOnce && G::kKind.source == WeightSource::kPacked && G::kStages > 3;
  constexpr int kFixed = NARROWMM_HOPPER ? G::kGeometry.fixed_width : 0;
  const int width = __shfl_sync(~0U, width_index<G>(tokens - kFixed), 0);
  Fragments fragments[2];
  typename Reader::Codes codes;
  const auto enter = [&](const Stage<G>& next, int first_chunk) {
    next.wait_full();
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
      weights.decode(fragments[i % 2], codes, slab);
      if (!ends_stage) {
        codes = weights.fetch(stage, position - chunk, chunk + (slab + 1) / G::kSlabs,
                              (slab + 1) % G::kSlabs);
      } else if (kLookAhead && !ends_tile) {
        Stage<G> next = stage;
        next.advance();
        enter(next, position + 1);
      }
      const uint64_t operand = stage.operand(chunk * G::kTokens);
      if constexpr (kFixed != 0) {
        ptx::start_mmas<G::kElement, G::kSparse, kFixed, true>(sums.slabs[slab], fragments[i % 2],
                                                               operand);
      }
      start_fitted_mmas<G>(width, sums.slabs[slab] + kFixed / 2, fragments[i % 2],
                           operand + kFixed * ptx::kOperandStep);
      ptx::wait_for_mmas<kFixed == 0 ? 1 : 2>();
      if (!kReleaseAtOnce && chunk == 0 && slab == 0 && position != range.begin)
        stage.release_previous();

      if (ends_tile) {
        ptx::wait_for_mmas<0>();
#pragma unroll
        for (auto& slab_sums : sums.slabs) ptx::pin_sums<G::kTokens / 2>(slab_sums);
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

// Multiplies MMAs [kFirst, kLast) of a chunk by the part of the tile that starts at `token`, and
// adds the result to the sums under its scales. Other warpgroups use the tensor cores meanwhile.
template <class G, int kFirst, int kLast>
void promote(float* sums, const Fragments& fragments, const Stage<G>& stage,
             const float (&row_scales)[2], int chunk, int token) {
  constexpr int kWidth = G::kGeometry.part_tokens;
  const int position = chunk * G::kTokens + token;
  float part[kWidth / 2];
  ptx::start_mmas<G::kElement, G::kSparse, kWidth, false, kFirst, kLast>(part, fragments,
                                                                         stage.operand(position));
  const auto load_scales = [&](int group) -> uint2 {
    if constexpr (!G::kKind.token_group_scales) return {__float_as_uint(1), __float_as_uint(1)};
    return ptx::load_shared8(stage.token_scales() + lane() % 4 * 8 + (position + group * 8) * 4);
  };
  constexpr int kEarly = G::kGeometry.early_scale_groups;
  uint2 token_scales[kWidth / 8];
#pragma unroll
  for (int group = 0; group < kEarly; ++group) token_scales[group] = load_scales(group);
  ptx::wait_for_mmas<0>();
#pragma unroll
  for (int group = kEarly; group < kWidth / 8; ++group) token_scales[group] = load_scales(group);
  ptx::pin_sums<kWidth / 2>(part);
#pragma unroll
  for (int i = 0; i < kWidth / 2; ++i) {
    const float token_scale =
        __uint_as_float(i % 2 == 0 ? token_scales[i / 4].x : token_scales[i / 4].y);
    float& sum = sums[token / 2 + i];
    sum = __fmaf_rn(part[i], row_scales[G::kKind.shared_scales ? 0 : i / 2 % 2] * token_scale, sum);
  }
}

// Each chunk's sums leave the tensor cores, which keep only 14 bits of FP8 sums and cannot scale.
template <class G, class Reader>
void accumulate_promoting(Sums<G>& sums, Stage<G>& stage, const Reader& weights,
                          ChunkRange<G> range, int tokens) {
  constexpr int kScales = G::kGeometry.scales_after_mma && G::kKind.group_size == 32 ? 2 : 1;
#pragma unroll 1
  for (int first = range.begin; first < range.end; first += G::kChunks) {
    stage.wait_full();
#pragma unroll
    for (int i = 0; i < G::kChunks * G::kSlabs; ++i) {
      const int chunk = i / G::kSlabs;
      const int slab = i % G::kSlabs;
      if (chunk > 0 && slab == 0 && first + chunk >= range.end) break;
      Fragments fragments;
      weights.decode(fragments, weights.fetch(stage, first, chunk, slab), slab);
      float scales[2][2] = {{1, 1}, {1, 1}};
      if constexpr (G::kGeometry.scales_after_mma) {
#pragma unroll
        for (int j = 0; j < (G::kKind.shared_scales ? 1 : 2 * kScales); ++j) {
          scales[j / 2][j % 2] = weights.scale(stage, first, slab, j % 2,
                                               chunk * G::kGeometry.chunk_columns + j / 2 * 32);
        }
      }
#pragma unroll
      for (int token = 0; token < G::kTokens; token += G::kGeometry.part_tokens) {
        if (token > 0 && token >= tokens) break;
        promote<G, 0, 4 / kScales>(sums.slabs[slab], fragments, stage, scales[0], chunk, token);
        if constexpr (kScales == 2) {
          promote<G, 2, 4>(sums.slabs[slab], fragments, stage, scales[1], chunk, token);
        }
      }
    }
    stage.release();
    stage.advance();
  }
}

}  // namespace narrowmm
