// From a warp's flipped sums to the output. Four lanes hold all of a token's channels in the tile,
// so they can also quantise them in groups of 128.
#pragma once

#include "cuda/kernels/gemm/epilogue/numbers.cuh"
#include "cuda/kernels/gemm/epilogue/targets.cuh"
#include "cuda/kernels/gemm/mainloop/flipped.cuh"
#include "cuda/kernels/quantize/quantize_chunk.cuh"
#include "numerics/pairs.h"

namespace narrowmm {

// Writes 128 bytes of each of a warp's 16 tokens at a time, through shared memory.
template <class G>
class LineWriter {
 public:
  static constexpr int kBytes = G::kKind.quantizes_groups ? 1 : 2;

  LineWriter(const GemmParams& params, const Work& work, const RowTargets<G>& targets)
      : stride_(params.out_row_stride_bytes) {
    const Thread thread;
    const uint32_t staging = shared_base() + G::kGeometry.staging_at + thread.warp * 16 * 128;
    write_at_ = staging + thread.lane % 8 * 128;
    write_piece_ = (thread.lane / 8 ^ thread.lane % 8) * 16;
    read_at_ = staging + thread.lane / 8 * 128;
    const int token = thread.warp * 16 + thread.lane / 8;
    const int channel = thread.lane % 8 * (16 / kBytes);
    tokens_left_ = work.tokens - token;
    channels_left_ = params.channels - (work.channel_tile * G::kChannels + channel);
    to_ = tile_address<G>(params, work, token, channel, kBytes);
#pragma unroll
    for (int i = 0; i < 4; ++i)
      rows_[i] = kAddsRows<G> ? targets.token(4 * i, thread.lane / 8) : 4 * i;
  }

  // A lane gives 4 bytes of each of four 16-byte pieces: the `side`-th 64 bytes of its token.
  void stage(int half, int side, const uint32_t (&words)[4]) const {
    ptx::store_matrices(write_at_ + half * 8 * 128 + (write_piece_ ^ side * 64), words);
  }

  void write(int first_channel) const {
    __syncwarp();
    uint4 pieces[4];
#pragma unroll
    for (int i = 0; i < 4; ++i)
      pieces[i] = ptx::load_shared16(read_at_ + i * 4 * 128 + (write_piece_ ^ i % 2 * 64));
    __syncwarp();
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      if (4 * i >= tokens_left_ || first_channel >= channels_left_) continue;
      put_run<G>(to_ + uint64_t{stride_} * rows_[i] + first_channel * kBytes, in_order(pieces[i]));
    }
  }

 private:
  // A lane's word of FP8 codes is two channels, and the two that come 8 later.
  static uint4 in_order(uint4 piece) {
    if constexpr (kBytes == 2) return piece;
    using formats::pick_bytes;
    return {pick_bytes(piece.x, piece.y, 0x5410), pick_bytes(piece.z, piece.w, 0x5410),
            pick_bytes(piece.x, piece.y, 0x7632), pick_bytes(piece.z, piece.w, 0x7632)};
  }

  uint32_t stride_;
  uint32_t write_at_;
  uint32_t write_piece_;  // swizzled; it is the same for reading
  uint32_t read_at_;
  int tokens_left_;
  int channels_left_;
  char* to_;
  uint32_t rows_[4];  // from to_, of the lane's four tokens
};

// The result in `block`, from both blocks' sums at one place. `row_scale` includes `output_scale`.
template <class G>
float flipped_result(float first, float second, int block, float row_scale,
                     const formats::ActivationNumbers& activation, float output_scale) {
  if (takes_output_scale<G>(false)) first *= row_scale;
  if (takes_output_scale<G>(true)) second *= row_scale;
  return activated<G>(block == 0 ? first : second, second, activation, output_scale);
}

template <class G>
void store_group_scale(const GemmParams& params, const Work& work, int token, int block,
                       float scale) {
  const int group = work.channel_tile * (G::kChannels / kFlippedBlockRows) + block;
  const int groups = params.channels / kFlippedBlockRows;
  if (token >= work.tokens || group >= groups) return;
  params.out_scales[work.batch * params.out_scale_batch_stride +
                    int64_t{work.first_token + token} * groups + group] = scale;
}

template <class G>
class FlippedEpilogue {
 public:
  FlippedEpilogue(const GemmParams& params, const Work& work, const BatchNumbers& numbers,
                  const RowTargets<G>& targets)
      : params_(params),
        work_(work),
        writer_(params, work, targets),
        activation_(numbers.activation()),
        output_scale_(numbers[kOutputScale]),
        row_scales_{output_scale_ * targets.weight(0, Thread().lane / 4),
                    output_scale_ * targets.weight(8, Thread().lane / 4)} {}

  void finish(const FlippedSums& sums) const {
#pragma unroll
    for (int block = 0; block * kFlippedBlockRows < G::kChannels; ++block) {
      if constexpr (G::kKind.quantizes_groups) {
        write_quantized(sums, block);
      } else {
        write_plain(sums, block);
      }
    }
  }

 private:
  using Group = formats::TraitOf<G::Weights::kNaturalTokens>;
  static constexpr int kRuns = formats::at_most(G::kChannels, kFlippedBlockRows) / 8;
  static_assert(Group::kGroupSize == kFlippedBlockRows);
  static_assert(!G::kKind.token_vector && !G::kKind.token_row_scales && !G::kKind.channel_vectors);

  // A lane's two results in a run of 8 channels, in 16 bits each.
  uint32_t result_pair(const FlippedSums& sums, int block, int run, int half) const {
    const auto result = [&](int i) {
      const int at = 4 * run + 2 * half + i;
      return flipped_result<G>(sums.blocks[0][at], sums.blocks[1][at], block, row_scales_[half],
                               activation_, output_scale_);
    };
    return formats::Pair<G::kKind.out>::of(result(0), result(1));
  }

  void write_plain(const FlippedSums& sums, int block) const {
#pragma unroll
    for (int first = 0; first < kRuns; first += 8) {
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        uint32_t words[4];
#pragma unroll
        for (int j = 0; j < 4; ++j)
          words[j] = result_pair(sums, block, first + i / 2 * 4 + j, i % 2);
        writer_.stage(i % 2, i / 2, words);
      }
      writer_.write(block * kFlippedBlockRows + first * 8);
    }
  }

  // The bits are those of quantising the 16-bit results in a second pass. A scale that is measured
  // over its values and has a floor is always in range for encode_quotients().
  void write_quantized(const FlippedSums& sums, int block) const {
    using Raw = stages::RawFloats<G::kKind.out, stages::kChunkValues>;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      Raw sides[2];
#pragma unroll
      for (int run = 0; run < kRuns; ++run)
        sides[run / 8].words[run % 8] = result_pair(sums, block, run, half);
      const uint32_t own = max(stages::measure_narrow(sides[0]), stages::measure_narrow(sides[1]));
      const formats::BlockScale scale = Group::choose_scale(stages::max_over_lanes(own, 4), {});
      store_scale(block, half, scale.factor);
#pragma unroll
      for (int side = 0; side < 2; ++side)
        writer_.stage(half, side, stages::encode_quotients<Group>(sides[side], scale.factor).words);
    }
    writer_.write(block * kFlippedBlockRows);
  }

  void store_scale(int block, int half, float scale) const {
    const Thread thread;
    const int token = thread.warp * 16 + half * 8 + thread.lane / 4;
    if (thread.lane % 4 == 0) store_group_scale<G>(params_, work_, token, block, scale);
  }

  const GemmParams& params_;
  Work work_;
  LineWriter<G> writer_;
  formats::ActivationNumbers activation_;
  float output_scale_;
  float row_scales_[2];  // the same, with the weights of a lane's two rows if the tile adds them
};

}  // namespace narrowmm
