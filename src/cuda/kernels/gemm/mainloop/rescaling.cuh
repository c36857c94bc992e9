// With fast_accum, sums stay in the tensor cores although a scale changes with every chunk. They
// are kept in units of the present chunk's scale, and so multiplied by the ratio of the last scale
// to this one before its products are added. That needs no registers for partial sums.
#pragma once

#include "cuda/kernels/gemm/token_scales.cuh"

namespace narrowmm {

// The unit of a row's or a token's sums. It is the chunk's scale, but no less than 2^-80 of the
// largest so far, so that sums cannot overflow and a scale of zero does not lose them.
class SumUnit {
 public:
  // Returns what the sums must be multiplied by.
  float move_to(float scale) {
    least_ = fmaxf(least_, __fmul_ru(fabsf(scale), 0x1p-80F));
    const float last = unit_;
    unit_ = fabsf(scale) < least_ ? least_ : scale;
    float ratio;
    asm("div.full.f32 %0, %1, %2;" : "=f"(ratio) : "f"(last), "f"(unit_));
    return last == 0 ? 0 : ratio;
  }
  float value() const { return unit_; }

 private:
  float unit_ = 0;
  float least_ = 0;
};

// Does nothing unless the variant rescales.
template <class G>
class Rescaling {
 public:
  using SlabSums = float[G::kSlabs][G::kTokens / 2];

  // The four lanes that share rows find the ratio of one row each.
  template <class Reader>
  void prepare(const Reader& weights, const Stage<G>& stage, int first_chunk, int chunk) {
    if constexpr (kByRows) ratio_ = unit_.move_to(weights.lane_scale(stage, first_chunk, chunk));
  }

  // Before a chunk's first MMA. Other warpgroups use the tensor cores meanwhile.
  void apply(SlabSums& sums, const Stage<G>& stage, int chunk) const {
    if constexpr (G::kGeometry.rescales) multiply(sums, ratio_, stage, chunk);
  }

  // After the last, and before its stage is released.
  void finish(SlabSums& sums, const Stage<G>& stage) const {
    if constexpr (G::kGeometry.rescales) multiply(sums, unit_.value(), stage, G::kChunks);
  }

 private:
  static constexpr bool kByRows = G::kGeometry.rescales && G::kGeometry.scales_after_mma;
  static constexpr int kCount = G::kTokens / 2;

  // By the rows' factors, or by a line of the tokens'.
  static void multiply(SlabSums& sums, float lane_factor, const Stage<G>& stage, int line) {
    float row_factors[2 * G::kSlabs];
    float2 token_factors[G::kTokens / 8];
    if constexpr (kByRows) {
#pragma unroll
      for (int i = 0; i < 2 * G::kSlabs; ++i) row_factors[i] = __shfl_sync(~0U, lane_factor, i, 4);
    }
    ptx::wait_for_mmas<0>();
    pin(sums);
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      if (!kByRows && i % 8 == 0) ScaleLines<G>::load(token_factors, stage, line, i / 4, i / 4 + 2);
#pragma unroll
      for (int slab = 0; slab < G::kSlabs; ++slab) {
        sums[slab][i] *= kByRows      ? row_factors[2 * slab + i / 2 % 2]
                         : i % 2 == 0 ? token_factors[i / 4].x
                                      : token_factors[i / 4].y;
      }
    }
    pin(sums);
  }

  static void pin(SlabSums& sums) {
#pragma unroll
    for (auto& slab : sums) ptx::pin_sums<kCount>(slab);
  }

  SumUnit unit_;
  float ratio_ = 0;
};

}  // namespace narrowmm
