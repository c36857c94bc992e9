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

// Calls visitor.operator()<width>() with the narrowest MMA width that holds `tokens`, by bisection.
template <class G, int kFirst = 0, int kEnd = G::kGeometry.width_count, class Visitor>
void with_width(int tokens, Visitor&& visitor) {
  constexpr int kMiddle = (kFirst + kEnd) / 2;
  constexpr int kWidth = G::kGeometry.widths[kMiddle];
  if constexpr (kMiddle == kFirst) {
    visitor.template operator()<kWidth>();
  } else if (tokens > kWidth) {
    with_width<G, kFirst, kMiddle>(tokens, visitor);
  } else {
    with_width<G, kMiddle, kEnd>(tokens, visitor);
  }
}

// The sums stay in the tensor cores. One slab's weights are decoded while the last one's multiply.
template <class G, class Reader>
void accumulate(Sums<G>& sums, Stage<G>& stage, const Reader& weights, ChunkRange<G> range,
                int tokens) {
  // The two sets of fragments alternate, so a lap of the loop takes an even number of them.
  constexpr int kLap = G::kChunks * G::kSlabs % 2 == 0 ? G::kChunks : 2 * G::kChunks;
  // Narrow MMAs are short, and memory is the limit: better to wait for them than to hold a stage.
  constexpr bool kReleaseAtOnce = G::kTokens <= 32 || !NARROWMM_HOPPER;
  Fragments fragments[2];
#pragma unroll 1
  for (int lap = range.begin;; lap += kLap) {
#pragma unroll
    for (int i = 0; i < kLap; ++i) {
      const int chunk = i % G::kChunks;
      if (chunk == 0) stage.wait_full();
#pragma unroll
      for (int slab = 0; slab < G::kSlabs; ++slab) {
        Fragments& next = fragments[(i * G::kSlabs + slab) % 2];
        weights.read(next, stage, lap + i - chunk, chunk, slab);
        with_width<G>(tokens, [&]<int kWidth>() {
          ptx::start_mmas<G::kElement, G::kSparse, kWidth, true>(
              sums.slabs[slab], next, stage.tokens() + chunk * G::kTokens * kChunkBytes);
        });
        ptx::wait_for_mmas<1>();
        if (!kReleaseAtOnce && chunk == 0 && slab == 0 && lap + i != range.begin) {
          stage.release_previous();
        }
      }
      if (lap + i + 1 == range.end) {
        ptx::wait_for_mmas<0>();
        stage.release();
        stage.advance();
#pragma unroll
        for (auto& slab_sums : sums.slabs) ptx::pin_sums<G::kTokens / 2>(slab_sums);
        return;
      }
      if (chunk == G::kChunks - 1) {
        if (kReleaseAtOnce) {
          ptx::wait_for_mmas<0>();
          stage.release();
        }
        stage.advance();
      }
    }
  }
}

// Multiplies MMAs [kFirst, kLast) of a chunk by the part of the tile that starts at `token`, and adds
// the result to the sums under its scales. Other warpgroups use the tensor cores meanwhile.
template <class G, int kFirst, int kLast>
void promote(float* sums, const Fragments& fragments, const Stage<G>& stage,
             const float (&row_scales)[2], int chunk, int token) {
  constexpr int kWidth = G::kGeometry.part_tokens;
  const int position = chunk * G::kTokens + token;
  float part[kWidth / 2];
  ptx::start_mmas<G::kElement, G::kSparse, kWidth, false, kFirst, kLast>(
      part, fragments, stage.tokens() + position * kChunkBytes);
  float token_scales[kWidth / 8][2];
#pragma unroll
  for (int group = 0; group < kWidth / 8; ++group) {
    uint2 bits{__float_as_uint(1), __float_as_uint(1)};
    if constexpr (G::kKind.token_group_scales) {
      bits = ptx::load_shared8(stage.token_scales() + lane() % 4 * 8 + (position + group * 8) * 4);
    }
    token_scales[group][0] = __uint_as_float(bits.x);
    token_scales[group][1] = __uint_as_float(bits.y);
  }
  ptx::wait_for_mmas<0>();
  ptx::pin_sums<kWidth / 2>(part);
#pragma unroll
  for (int i = 0; i < kWidth / 2; ++i) {
    float& sum = sums[token / 2 + i];
    sum = __fmaf_rn(part[i], row_scales[i / 2 % 2] * token_scales[i / 4][i % 2], sum);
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
      weights.read(fragments, stage, first, chunk, slab);
      float scales[2][2] = {{1, 1}, {1, 1}};
      if constexpr (G::kGeometry.scales_after_mma) {
#pragma unroll
        for (int j = 0; j < 2 * kScales; ++j) {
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
