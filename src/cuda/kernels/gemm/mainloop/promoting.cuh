// A math warp's walk along a tile's columns, where each chunk's sums leave the tensor cores: those
// keep only 14 bits of FP8 sums, and cannot scale.
#pragma once

#include "cuda/kernels/gemm/mainloop/mainloop.cuh"

namespace narrowmm {

// The products of one of a chunk's runs of MMAs with the part of the tile that starts at `token`.
template <class G>
using PartialSums = float[G::kGeometry.part_tokens / 2];

template <class G, int kPart>
void start_part(PartialSums<G>& part, const Fragments& fragments, const Stage<G>& stage, int chunk,
                int token) {
  constexpr int kWidth = G::kGeometry.part_tokens;
  constexpr int kFirst = kPart * 4 / G::kGeometry.chunk_scales;
  constexpr int kLast = (kPart + 1) * 4 / G::kGeometry.chunk_scales;
  const int position = chunk * G::kTokens + token;
  if constexpr (G::kGeometry.warp_mma) {
    ptx::warp_mmas<G::kElement, kWidth, false, kFirst, kLast, G::kGeometry.in_words>(
        part, fragments, stage.tokens() + position * kChunkBytes);
  } else {
    ptx::start_mmas<G::kElement, G::kSparse, kWidth, false, kFirst, kLast>(part, fragments,
                                                                           stage.operand(position));
  }
}

// Adds them under their scales, with kLater parts started after them. Other warpgroups use the
// tensor cores meanwhile.
template <class G, int kLater = 0>
void add_part(float* sums, PartialSums<G>& part, const Stage<G>& stage,
              const float (&row_scales)[2], int chunk, int token) {
  constexpr int kWidth = G::kGeometry.part_tokens;
  const int first = token / 8;
  const int early = first + G::kGeometry.early_scale_groups;
  const int last = first + kWidth / 8;
  // An interleaved pair of groups is not split.
  const int late = ScaleLines<G>::kInterleaved && early < last ? early / 2 * 2 : early;
  float2 token_scales[G::kTokens / 8];
  const auto load_scales = [&](int from, int to) {
    if (G::kKind.token_group_scales) ScaleLines<G>::load(token_scales, stage, chunk, from, to);
  };
  load_scales(first, late);
  if constexpr (!G::kGeometry.warp_mma) ptx::wait_for_mmas<kLater>();
  load_scales(late, last);
  if constexpr (!G::kGeometry.warp_mma) ptx::pin_sums<kWidth / 2>(part);
#pragma unroll
  for (int i = 0; i < kWidth / 2; ++i) {
    const float2& pair = token_scales[first + i / 4];
    const float token_scale = !G::kKind.token_group_scales ? 1 : i % 2 == 0 ? pair.x : pair.y;
    float& sum = sums[token / 2 + i];
    sum = __fmaf_rn(part[i], row_scales[G::kKind.shared_scales ? 0 : i / 2 % 2] * token_scale, sum);
  }
}

template <class G, int kPart>
void promote(float* sums, const Fragments& fragments, const Stage<G>& stage,
             const float (&row_scales)[2], int chunk, int token) {
  PartialSums<G> part;
  start_part<G, kPart>(part, fragments, stage, chunk, token);
  add_part(sums, part, stage, row_scales, chunk, token);
}

// A chunk in kParts runs of MMAs, each under scales of its own.
template <class G, int kParts, int kPart = 0>
void promote_parts(float* sums, const Fragments& fragments, const Stage<G>& stage,
                   const float (&row_scales)[kParts][2], int chunk, int token) {
  if constexpr (G::kGeometry.overlaps_parts) {
    PartialSums<G> first;
    PartialSums<G> second;
    start_part<G, 0>(first, fragments, stage, chunk, token);
    start_part<G, 1>(second, fragments, stage, chunk, token);
    add_part<G, 1>(sums, first, stage, row_scales[0], chunk, token);
    ptx::pin_sums<G::kGeometry.part_tokens / 2>(sums + token / 2);
    add_part(sums, second, stage, row_scales[1], chunk, token);
  } else {
    promote<G, kPart>(sums, fragments, stage, row_scales[kPart], chunk, token);
    if constexpr (kPart + 1 < kParts) {
      promote_parts<G, kParts, kPart + 1>(sums, fragments, stage, row_scales, chunk, token);
    }
  }
}

template <class G, class Reader>
void accumulate_promoting(Sums<G>& sums, Stage<G>& stage, const Reader& weights,
                          ChunkRange<G> range, int tokens) {
  constexpr int kParts = G::kGeometry.chunk_scales;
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
      float scales[kParts][2];
#pragma unroll
      for (int j = 0; j < 2 * kParts; ++j) {
        float& scale = scales[j / 2][j % 2] = 1;
        if constexpr (G::kGeometry.scales_after_mma) {
          const int column = (chunk * kParts + j / 2) * G::kGeometry.chunk_columns / kParts;
          if (j % 2 == 0 || !G::kKind.shared_scales)
            scale = weights.scale(stage, first, slab, j % 2, column);
        }
      }
#pragma unroll
      for (int token = 0; token < G::kTokens; token += G::kGeometry.part_tokens) {
        if (token > 0 && token >= tokens) break;
        promote_parts<G, kParts>(sums.slabs[slab], fragments, stage, scales, chunk, token);
      }
    }
    stage.release();
    stage.advance();
  }
}

}  // namespace narrowmm
