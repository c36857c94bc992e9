// The walk along a flipped tile whose weights have blocks of 64 or 32. Products leave the tensor
// cores two or four times a chunk, so a warp scales those of one step while the next is made.
//
// A step is one column of blocks, a `part` of the chunk, by 64 of the tile's weight rows.
#pragma once

#include "cuda/kernels/gemm/mainloop/flipped.cuh"

namespace narrowmm {

template <class G>
class SmallBlockSteps {
 public:
  explicit SmallBlockSteps(int warpgroup) : reader_(warpgroup) {}

  void enter(const Stage<G>& stage) {
    reader_.read_codes(stage, 0);
    load_scales(stage, 0);
    reader_.read_scales(stage, 0);
  }

  // Enters `next` before it scales the last step.
  void add_chunk(FlippedSums& sums, const Stage<G>& stage, const Stage<G>& next) {
    bool next_is_full = false;
    start(stage, 0);
#pragma unroll
    for (int step = 0; step < kSteps; ++step) {
      if (step + 1 < kSteps) start(stage, step + 1);
      if (step + 2 < kSteps && (step + 2) % kPartSteps == 0)
        reader_.read_codes(stage, (step + 2) / kPartSteps);
      float2 scales[kBlocks];
#pragma unroll
      for (int i = 0; i < kBlocks; ++i) scales[i] = reader_.with_token_scales(weight_scales_[i]);
      if (step + 1 < kSteps) {
        load_scales(stage, step + 1);
        if (step + 2 == kSteps) next_is_full = next.is_full();
        ptx::wait_for_mmas<1>();
      } else {
        ptx::wait_for_mmas<0>();
        next.wait_full(next_is_full);
        enter(next);
        stage.release();
      }
      add(sums, step, scales);
    }
  }

 private:
  static constexpr int kWidth = 64;
  static constexpr int kSide = kFlippedBlockRows / G::kGeometry.chunk_scales;
  static constexpr int kBlocks = kWidth / kSide;  // in a step
  static constexpr int kPartSteps = G::kRows / kWidth;
  static constexpr int kSteps = G::kGeometry.chunk_scales * kPartSteps;

  static int first_row(int step) { return step % kPartSteps * kWidth; }

  void load_scales(const Stage<G>& stage, int step) {
#pragma unroll
    for (int i = 0; i < kBlocks; ++i)
      weight_scales_[i] =
          reader_.weight_scale(stage, first_row(step) + i * kSide, step / kPartSteps);
  }

  void start(const Stage<G>& stage, int step) {
    reader_.start(products_[step % 2], stage, first_row(step), step / kPartSteps);
  }

  void add(FlippedSums& sums, int step, const float2 (&scales)[kBlocks]) {
    const int row = first_row(step);
    float* to = sums.blocks[row / kFlippedBlockRows] + row % kFlippedBlockRows / 2;
    float* products = products_[step % 2][0];
    ptx::pin_sums<kWidth / 2>(products);
#pragma unroll
    for (int i = 0; i < kBlocks; ++i)
      add_scaled<kSide / 2>(to + i * kSide / 2, products + i * kSide / 2, scales[i]);
    ptx::pin_sums<kWidth / 2>(to);
  }

  FlippedReader<G> reader_;
  float weight_scales_[kBlocks];
  float products_[2][1][kWidth / 2];
};

template <class G>
void accumulate_small_blocks(FlippedSums& sums, TailSums<G>& tail, Stage<G>& stage, int chunks,
                             int warpgroup, bool has_tail) {
  SmallBlockSteps<G> steps(warpgroup);
  stage.wait_full();
  steps.enter(stage);
#pragma unroll 1
  for (int left = chunks; left > 0; --left, stage.advance()) {
    Stage<G> next = stage;
    if (left > 1) next.advance();
    if constexpr (G::kTailTokens != 0) {
      if (has_tail) add_tail_chunk(tail, stage, warpgroup);
    }
    steps.add_chunk(sums, stage, next);
  }
}

}  // namespace narrowmm
