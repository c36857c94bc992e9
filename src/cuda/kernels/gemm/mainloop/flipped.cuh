// A math warp's walk along a flipped tile: its 16 tokens are the A operand, and each 128 x 128
// block of weights is B. A thread's 64 partial sums then need only two scales.
#pragma once

#include "cuda/kernels/gemm/ring.cuh"
#include "cuda/kernels/gemm/schedule/schedule.cuh"
#include "cuda/kernels/ptx/mma.cuh"

namespace narrowmm {

// Lane l has blocks[block][4 * run + 2 * half + i] for the warp's token 8 * half + l / 4 and the
// block's row 8 * run + 2 * (l % 4) + i. A gated tile's blocks are gate and up.
struct FlippedSums {
  static constexpr int kCount = kFlippedBlockRows / 2;
  float blocks[2][kCount] = {};
};

// What a thread takes from a stage before its MMAs.
template <class G>
class FlippedReader {
 public:
  FlippedReader() {
    const Thread thread;
    codes_at_ = (thread.warp * 16 + thread.lane % 16) * kChunkBytes +
                (thread.lane / 16 ^ thread.lane % 8) * 16;
    scales_at_ = (thread.warp * 16 + thread.lane / 4) * 4;
  }

  void read(const Stage<G>& stage) {
    stage.wait_full();
#pragma unroll
    for (int j = 0; j < 4; ++j)
      ptx::load_matrices(tokens.a[j], stage.tokens() + (codes_at_ ^ j * 32));
#pragma unroll
    for (int half = 0; half < 2; ++half)
      token_scales_[half] = load_scale(stage.token_scales() + scales_at_ + half * 32);
  }

  float2 scales(const Stage<G>& stage, int block) const {
    const float scale = load_scale(stage.side() + block * G::kGeometry.side_stage_bytes / 2);
    return {scale * token_scales_[0], scale * token_scales_[1]};
  }

  Fragments tokens;

 private:
  static float load_scale(uint32_t from) { return __uint_as_float(ptx::load_shared<4>(from)); }

  uint32_t codes_at_;
  uint32_t scales_at_;
  float token_scales_[2];
};

// While one warpgroup adds up a block's products, the other has the tensor cores.
template <class G>
void accumulate_flipped(FlippedSums& sums, Stage<G>& stage, int chunks) {
  FlippedReader<G> reader;
#pragma unroll 1
  for (int left = chunks; left > 0; --left, stage.advance()) {
    reader.read(stage);
#pragma unroll
    for (int block = 0; block < 2; ++block) {
      float part[FlippedSums::kCount];
      ptx::start_mmas<G::kElement, false, kFlippedBlockRows, false>(
          part, reader.tokens,
          ptx::shared_operand(stage.weights()) + block * kFlippedBlockRows * ptx::kOperandStep);
      const float2 scales = reader.scales(stage, block);
      ptx::wait_for_mmas<0>();
      if (block == 1) stage.release();
      ptx::pin_sums<FlippedSums::kCount>(part);
#pragma unroll
      for (int i = 0; i < FlippedSums::kCount; ++i) {
        float& sum = sums.blocks[block][i];
        sum = __fmaf_rn(part[i], i / 2 % 2 == 0 ? scales.x : scales.y, sum);
      }
    }
  }
}

// For a warpgroup that has no tokens in the tile.
template <class G>
void pass_stages(Stage<G>& stage, int chunks) {
#pragma unroll 1
  for (int left = chunks; left > 0; --left, stage.advance()) {
    stage.wait_full();
    stage.release();
  }
}

}  // namespace narrowmm
