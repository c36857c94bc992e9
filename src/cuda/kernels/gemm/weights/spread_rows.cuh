// Packed rows whose weights FP16 cannot hold under one exponent: see numerics/packed_layout.h.
//
// The main loop loses their smallest blocks, so afterwards a warp that has such a row sums it
// again: from global memory, with bare codes in the MMA and each block's scale applied in FP32.
// That is slow, but trained weights span far less than the 2^24 that it takes.
#pragma once

#include "cuda/kernels/gemm/mainloop/mainloop.cuh"
#include "cuda/kernels/gemm/tokens.cuh"
#include "numerics/addressing.h"
#include "numerics/pairs.h"

namespace narrowmm {

template <class G>
constexpr bool may_have_spread_rows() {
  if constexpr (G::kKind.source == WeightSource::kPacked && G::kElement == Format::kFp16) {
    return G::Weights::kMaySpread && !G::kGeometry.scales_after_mma;
  } else {
    return false;
  }
}

template <class G, bool kPossible = may_have_spread_rows<G>()>
struct SpreadRows {
  SpreadRows(const GemmParams& /*params*/, const Work& /*work*/) {}
  void mend(Sums<G>& /*sums*/, const GemmParams& /*params*/, const Work& /*work*/) const {}
};

template <class G>
class SpreadRows<G, true> {
 public:
  // Each lane starts to load the mark of one of the warp's rows.
  SpreadRows(const GemmParams& params, const Work& work) {
    const Thread thread;
    mark_ = *row_of(params, work, thread, thread.lane % 8, thread.lane / 16 % G::kSlabs,
                    thread.lane / 8 % 2)
                 .mark;
  }

  // Other rows keep their sums, so that their bits do not depend on which rows share a warp.
  void mend(Sums<G>& sums, const GemmParams& params, const Work& work) const {
    const uint32_t spread = __ballot_sync(~0U, (mark_ & packed::kSpreadRow) != 0);
    if (spread == 0) return;
    constexpr int kGroups = G::kTokens / 8;
#pragma unroll 1
    for (int item = 0; item < G::kSlabs * kGroups; ++item) {
      const int slab = item / kGroups;
      const int first_token = item % kGroups * 8;
      if ((spread >> 16 * slab & 0xFFFF) == 0 || first_token >= work.tokens) continue;
      float exact[4] = {};
      sum_by_blocks(exact, params, work, slab, first_token);
      const uint32_t mine = spread >> (16 * slab + lane() / 4);
#pragma unroll
      for (int i = 0; i < G::kSlabs * kGroups * 4; ++i) {
        float& sum = sums.slabs[i / 4 / kGroups][i % (4 * kGroups)];
        if (i / 4 == item && (mine >> i / 2 % 2 * 8 & 1) != 0) sum = exact[i % 4];
      }
    }
  }

 private:
  using F = typename G::Weights;
  using Row = formats::PackedRow<F>;
  static constexpr int kRunColumns = 32;
  static_assert(F::kGroupSize == kRunColumns);

  static Row row_of(const GemmParams& params, const Work& work, Thread thread, int line, int slab,
                    int half) {
    const int tile_row = G::first_row(thread, line) + G::row_step(slab, half);
    return {params.weights[G::projection_of(tile_row)].matrix, work.batch,
            weight_row<G>(params, work, tile_row)};
  }

  // Of a normal power of two. A division would be a call, which a kernel with wgmma must not make.
  static float inverse_of(float power) {
    return formats::from_bits(formats::to_bits(0x1p127F) - formats::to_bits(power));
  }

  // One slab by 8 tokens, over this block's chunks, in the units that the epilogue expects.
  static void sum_by_blocks(float (&sums)[4], const GemmParams& params, const Work& work, int slab,
                            int first_token) {
    const Thread thread;
    const Row rows[2] = {row_of(params, work, thread, thread.lane / 4, slab, 0),
                         row_of(params, work, thread, thread.lane / 4, slab, 1)};
    const int token = min(first_token + int(thread.lane / 4), work.tokens - 1);
    uint32_t token_row = source_row(params, work.first_token + token);
    if (G::kKind.token_vector && token_row >= params.token_rows) token_row = 0;
    const auto* token_pairs = reinterpret_cast<const uint32_t*>(
        static_cast<const char*>(params.tokens.data) +
        work.batch * params.tokens.batch_stride_bytes + token_row * params.tokens.row_stride_bytes);

    const ChunkRange<G> range(params);
#pragma unroll 1
    for (int run = 2 * range.begin; run < 2 * range.end; ++run) {
      uint32_t a[2][4];
      uint32_t b[4];
      float scales[2];
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const Row& row = rows[half];
        const uint32_t codes = F::unpack_word(*row.word(run, thread.lane % 4), Layout::kPacked16);
        const uint32_t zero_point = row.zero_point_code(run);
#pragma unroll
        for (int pair = 0; pair < 4; ++pair) {
          a[pair / 2][pair % 2 * 2 + half] = formats::Pair<G::kElement>::of(
              formats::unscaled<F>(codes >> 8 * pair & 15, zero_point),
              formats::unscaled<F>(codes >> (8 * pair + 4) & 15, zero_point));
        }
        // A block of zeros may have any scale, also one far above the row's exponent.
        const float scale = F::Scale::decode(row.scale_code(run, Layout::kPacked16));
        const float inverse = inverse_of(F::template row_factor<G::kElement>(*row.exponent));
        scales[half] = formats::at_most(scale * inverse, formats::kLargestFloat);
      }
#pragma unroll
      for (int pair = 0; pair < 4; ++pair) {
        const int column = run * kRunColumns - params.leading_columns +
                           packed::column_of_weight16(thread.lane % 4, 2 * pair);
        b[pair] = column >= 0 && column < params.columns ? __ldcg(token_pairs + column / 2) : 0;
      }
      float part[4] = {};
      ptx::mma<G::kElement>(part, a[0], b[0], b[1]);
      ptx::mma<G::kElement>(part, a[1], b[2], b[3]);
#pragma unroll
      for (int i = 0; i < 4; ++i) sums[i] = __fmaf_rn(part[i], scales[i / 2], sums[i]);
    }
  }

  uint32_t mark_;
};

}  // namespace narrowmm
