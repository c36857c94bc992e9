// A math warp's walk along a flipped tile: its 16 tokens are the A operand, and each 128 x 128
// block of weights is B. A thread's 64 partial sums then need only two scales. Where the format's
// blocks are smaller, each of their columns is a part of its own, with two scales for each.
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

  static constexpr int kPartMmas = 4 / G::kGeometry.chunk_scales;

  void read(const Stage<G>& stage, int part) {
#pragma unroll
    for (int j = 0; j < kPartMmas; ++j)
      ptx::load_matrices(tokens.a[j], stage.tokens() + (codes_at_ ^ (part * kPartMmas + j) * 32));
#pragma unroll
    for (int half = 0; half < 2; ++half)
      token_scales_[half] = load_scale(stage.token_scales() + scales_at_ + half * 32);
  }

  // For a row of the tile.
  static float weight_scale(const Stage<G>& stage, int row, int part) {
    const int item = row / G::kGeometry.side_sharing * G::kGeometry.side_units + part;
    return load_scale(stage.side() + item * 4);
  }
  float2 with_token_scales(float scale) const {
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
void add_flipped_part(FlippedSums& sums, const Stage<G>& stage, const FlippedReader<G>& reader,
                      int part) {
  constexpr int kParts = G::kGeometry.chunk_scales;
  constexpr int kMmas = FlippedReader<G>::kPartMmas;
  constexpr int kAlike = FlippedSums::kCount / kParts;  // sums under one scale of the weights
#pragma unroll
  for (int block = 0; block < 2; ++block) {
    float products[FlippedSums::kCount];
    ptx::start_mmas<G::kElement, false, kFlippedBlockRows, false, 0, kMmas>(
        products, reader.tokens,
        ptx::shared_operand(stage.weights()) + block * kFlippedBlockRows * ptx::kOperandStep +
            2 * part * kMmas);
    const auto scale_of = [&](int run) {
      return reader.weight_scale(stage, (block * kParts + run) * kFlippedBlockRows / kParts, part);
    };
    float2 scales = reader.with_token_scales(scale_of(0));
    ptx::wait_for_mmas<0>();
#pragma unroll
    for (int run = 0; run < kParts; ++run) {
      const float next = run + 1 < kParts ? scale_of(run + 1) : 0;
      if (block == 1 && run + 1 == kParts) stage.release(part + 1 == kParts);
      if (run == 0) ptx::pin_sums<FlippedSums::kCount>(products);
#pragma unroll
      for (int i = run * kAlike; i < (run + 1) * kAlike; ++i) {
        float& sum = sums.blocks[block][i];
        sum = __fmaf_rn(products[i], i / 2 % 2 == 0 ? scales.x : scales.y, sum);
      }
      scales = reader.with_token_scales(next);
    }
  }
}

template <class G>
void accumulate_flipped(FlippedSums& sums, Stage<G>& stage, int chunks) {
  FlippedReader<G> reader;
#pragma unroll 1
  for (int left = chunks; left > 0; --left, stage.advance()) {
    stage.wait_full();
#pragma unroll 1
    for (int part = 0; part < G::kGeometry.chunk_scales; ++part) {
      reader.read(stage, part);
      add_flipped_part(sums, stage, reader, part);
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
