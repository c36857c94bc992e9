// A math warp's walk along a flipped tile: its 16 tokens are the A operand, and each 128 x 128
// block of weights is B. A thread's 64 partial sums then need only two scales.
//
// A tail of a few more tokens is multiplied the other way round, by the same stages. It spares an
// expert that overflows its tile from reading its weights again.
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

// Lane l has blocks[block][4 * group + 2 * half + i] for the tail's token 8 * group + 2 * (l % 4) +
// i and the block's row 16 * warp + 8 * half + l / 4.
template <class G>
struct TailSums {
  static constexpr int kCount = formats::at_least(G::kTailTokens / 2, 1);
  float blocks[2][kCount] = {};
};

// A thread's operands in a stage. A `part` of a chunk is one column of the weights' blocks.
template <class G>
class FlippedReader {
 public:
  static constexpr int kPartMmas = 4 / G::kGeometry.chunk_scales;

  explicit FlippedReader(int warpgroup) : first_token_(warpgroup * kFlippedWarpgroupTokens) {
    const Thread thread;
    codes_at_ = (thread.warp * 16 + thread.lane % 16) * kChunkBytes +
                (thread.lane / 16 ^ thread.lane % 8) * 16;
    scales_at_ = (thread.warp * 16 + thread.lane / 4) * 4;
  }

  void read_codes(const Stage<G>& stage, int part) {
#pragma unroll
    for (int j = 0; j < kPartMmas && !G::kTile.flips_in_place(); ++j) {
      ptx::load_matrices(codes_[part % 2].a[j],
                         stage.tokens() + (codes_at_ ^ (part * kPartMmas + j) * 32));
    }
  }

  void read_scales(const Stage<G>& stage, int chunk) {
    const uint32_t from = stage.token_scales() + scales_at_ + chunk * G::kTokens * 4;
#pragma unroll
    for (int half = 0; half < 2; ++half) token_scales_[half] = load_scale(from + half * 32);
  }

  // Starts a part's MMAs with the tile's weight rows from `row`.
  template <int kCount>
  void start(float (&products)[1][kCount], const Stage<G>& stage, int row, int part,
             int chunk = 0) const {
    const uint32_t weights = ptx::shared_operand(stage.weights()) +
                             (chunk * G::kRows + row) * ptx::kOperandStep + 2 * part * kPartMmas;
    if constexpr (G::kTile.flips_in_place()) {
      const uint32_t tokens = stage.operand(chunk * G::kTokens + first_token_);
      ptx::start_shared_mmas<G::kElement, 2 * kCount, false, kPartMmas>(
          products, tokens + 2 * part * kPartMmas, weights);
    } else {
      ptx::start_mmas<G::kElement, false, 2 * kCount, false, 0, kPartMmas>(
          products[0], codes_[part % 2], weights);
    }
  }

  // For a row of the tile, and a part counted from the stage's first.
  static float weight_scale(const Stage<G>& stage, int row, int part) {
    const int item = row / G::kGeometry.side_sharing * G::kGeometry.side_units + part;
    return load_scale(stage.side() + item * 4);
  }
  float2 with_token_scales(float scale) const {
    return {scale * token_scales_[0], scale * token_scales_[1]};
  }

 private:
  static float load_scale(uint32_t from) { return __uint_as_float(ptx::load_shared<4>(from)); }

  int first_token_;
  uint32_t codes_at_;
  uint32_t scales_at_;
  Fragments codes_[2];
  float token_scales_[2];
};

// `scales` are those of a lane's two tokens.
template <int kCount>
void add_scaled(float* sums, const float* products, float2 scales) {
#pragma unroll
  for (int i = 0; i < kCount; ++i)
    sums[i] = __fmaf_rn(products[i], i / 2 % 2 == 0 ? scales.x : scales.y, sums[i]);
}

// A warpgroup takes half the rows of each block. The roundings are those of the flipped tokens.
template <class G>
void add_tail_chunk(TailSums<G>& sums, const Stage<G>& stage, int warpgroup) {
  constexpr int kParts = G::kGeometry.chunk_scales;
  constexpr int kMmas = FlippedReader<G>::kPartMmas;
  constexpr int kCount = TailSums<G>::kCount;
  const Thread thread;
  const int row = kParts == 1 ? 0 : thread.warp * 16;
  const uint32_t weights =
      ptx::shared_operand(stage.weights()) + warpgroup * 64 * ptx::kOperandStep;
  float products[kParts][2][kCount];
  float weight_scales[kParts][2];
#pragma unroll
  for (int part = 0; part < kParts; ++part) {
    ptx::start_shared_mmas<G::kElement, G::kTailTokens, false, kMmas>(
        products[part], weights + 2 * part * kMmas,
        stage.operand(kFlippedTokens) + 2 * part * kMmas, kFlippedBlockRows * ptx::kOperandStep);
#pragma unroll
    for (int block = 0; block < 2; ++block) {
      weight_scales[part][block] =
          FlippedReader<G>::weight_scale(stage, block * kFlippedBlockRows + row, part);
    }
  }
  uint2 token_scales[kCount / 4];
#pragma unroll
  for (int group = 0; group < kCount / 4; ++group) {
    token_scales[group] = ptx::load_shared8(stage.token_scales() + thread.lane % 4 * 8 +
                                            (kFlippedTokens + group * 8) * 4);
  }
  ptx::wait_for_mmas<0>();
#pragma unroll
  for (int j = 0; j < 2 * kParts; ++j) {
    ptx::pin_sums<kCount>(products[j / 2][j % 2]);
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      const uint32_t token_scale = i % 2 == 0 ? token_scales[i / 4].x : token_scales[i / 4].y;
      const float scale = weight_scales[j / 2][j % 2] * __uint_as_float(token_scale);
      sums.blocks[j % 2][i] = __fmaf_rn(products[j / 2][j % 2][i], scale, sums.blocks[j % 2][i]);
    }
  }
}

// While one warpgroup adds up a block's products, the other has the tensor cores.
template <class G>
void accumulate_flipped(FlippedSums& sums, TailSums<G>& tail, Stage<G>& stage, int chunks,
                        int warpgroup, bool has_tail) {
  FlippedReader<G> reader(warpgroup);
#pragma unroll 1
  for (int left = chunks; left > 0; --left, stage.advance()) {
    stage.wait_full();
    if constexpr (G::kTailTokens != 0) {
      if (has_tail) add_tail_chunk(tail, stage, warpgroup);
    }
    reader.read_codes(stage, 0);
    reader.read_scales(stage, 0);
#pragma unroll
    for (int block = 0; block < 2; ++block) {
      float products[1][FlippedSums::kCount];
      reader.start(products, stage, block * kFlippedBlockRows, 0);
      const float2 scales =
          reader.with_token_scales(reader.weight_scale(stage, block * kFlippedBlockRows, 0));
      ptx::wait_for_mmas<0>();
      if (block == 1) stage.release();
      ptx::pin_sums<FlippedSums::kCount>(products[0]);
      add_scaled<FlippedSums::kCount>(sums.blocks[block], products[0], scales);
    }
  }
}

// A tile of one block has registers for the products of a whole stage, and scales each chunk's
// while the later ones are made. Chunks past the matrix's end hold zeros.
template <class G, int kChunk = 0>
void add_chunks(FlippedSums& sums, float (&products)[G::kChunks][1][G::kRows / 2],
                const float2 (&scales)[G::kChunks], const Stage<G>& stage) {
  constexpr int kLater = G::kChunks - 1 - kChunk;
  ptx::wait_for_mmas<kLater>();
  if (kLater == 0) stage.release();
  ptx::pin_sums<G::kRows / 2>(products[kChunk][0]);
  add_scaled<G::kRows / 2>(sums.blocks[0], products[kChunk][0], scales[kChunk]);
  ptx::pin_sums<G::kRows / 2>(sums.blocks[0]);
  if constexpr (kLater != 0) add_chunks<G, kChunk + 1>(sums, products, scales, stage);
}

template <class G>
void accumulate_one_block(FlippedSums& sums, Stage<G>& stage, int chunks, int warpgroup) {
  FlippedReader<G> reader(warpgroup);
#pragma unroll 1
  for (int left = chunks; left > 0; left -= G::kChunks, stage.advance()) {
    stage.wait_full();
    float products[G::kChunks][1][G::kRows / 2];
    float2 scales[G::kChunks];
#pragma unroll
    for (int chunk = 0; chunk < G::kChunks; ++chunk) {
      reader.read_scales(stage, chunk);
      scales[chunk] = reader.with_token_scales(reader.weight_scale(stage, 0, chunk));
      reader.start(products[chunk], stage, 0, 0, chunk);
    }
    add_chunks(sums, products, scales, stage);
  }
}

// For a warpgroup that has no tokens in the tile.
template <class G>
void pass_stages(Stage<G>& stage, int chunks) {
#pragma unroll 1
  for (int left = chunks; left > 0; left -= G::kChunks, stage.advance()) {
    stage.wait_full();
    stage.release();
  }
}

}  // namespace narrowmm
