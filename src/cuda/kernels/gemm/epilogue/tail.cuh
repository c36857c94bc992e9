// From the sums of a flipped tile's tail to the output. Each token's channels are spread over all
// eight warps, so they meet in the staging area of one: token t goes to warp t % 8.
#pragma once

#include "cuda/kernels/gemm/epilogue/flipped.cuh"

namespace narrowmm {

template <class G>
class TailEpilogue {
 public:
  // Starts its loads, which then pass behind the rest of the tile's epilogue.
  TailEpilogue(const GemmParams& params, const Work& work, const BatchNumbers& numbers)
      : params_(params), work_(work), numbers_(numbers) {
    if constexpr (kAddsRows<G> && G::kTailTokens != 0) {
      const int token = kFlippedTokens + Thread().lane;
      if (token < work.tokens)
        target_ =
            __ldcg(reinterpret_cast<const int2*>(params.row_targets) + work.first_token + token);
    }
  }

  // Both warpgroups call this, when they have finished with their own staging areas.
  void finish(const TailSums<G>& sums) const {
    if (work_.tokens <= kFlippedTokens) return;
    const Thread thread;
    uint32_t pairs[kGroups][4];
#pragma unroll
    for (int group = 0; group < kGroups; ++group) finish_group(pairs[group], sums, group, thread);
    ptx::sync_threads<G::kMathThreads>(kMathBarrier);
    const int run = thread.lane / 16 * kBlockRuns + thread.warp * 2 + thread.lane / 8 % 2;
#pragma unroll
    for (int group = 0; group < kGroups; ++group)
      ptx::store_matrices_transposed(staged(thread.lane % 8, group, run), pairs[group]);
    ptx::sync_threads<G::kMathThreads>(kMathBarrier);
    write(thread);
    __syncwarp();
  }

 private:
  using Group = formats::TraitOf<G::Weights::kNaturalTokens>;
  static constexpr int kGroups = G::kTailTokens / 8;
  static constexpr int kBlockRuns = kFlippedBlockRows / 8;
  static constexpr int kBytes = LineWriter<G>::kBytes;
  static_assert(kGroups <= 4);

  // A run of 8 channels of token 8 * group + warp.
  static uint32_t staged(uint32_t warp, uint32_t group, uint32_t run) {
    return shared_base() + G::kGeometry.staging_at + warp * 2048 + group * 512 + (run ^ warp) * 16;
  }

  // A gated tile fills only the first block's two matrices.
  void finish_group(uint32_t (&pairs)[4], const TailSums<G>& sums, int group, Thread thread) const {
    const formats::ActivationNumbers activation = numbers_.activation();
    const float output_scale = numbers_[kOutputScale];
    float row_scales[2] = {output_scale, output_scale};
#pragma unroll
    for (int i = 0; i < 2 && kAddsRows<G>; ++i)
      row_scales[i] *=
          __int_as_float(__shfl_sync(~0U, target_.y, group * 8 + thread.lane % 4 * 2 + i));
#pragma unroll
    for (int matrix = 0; matrix < 4; ++matrix) {
      const auto result = [&](int i) {
        const int at = 4 * group + matrix % 2 * 2 + i;
        return flipped_result<G>(sums.blocks[0][at], sums.blocks[1][at], matrix / 2, row_scales[i],
                                 activation, output_scale);
      };
      pairs[matrix] =
          G::kGated && matrix >= 2 ? 0 : formats::Pair<G::kKind.out>::of(result(0), result(1));
    }
  }

  // Eight lanes write 128 bytes of a token at a time.
  void write(Thread thread) const {
    const int group = thread.lane / 8;
    const int token = kFlippedTokens + group * 8 + thread.warp;
    char* to = tile_address<G>(params_, work_, token, 0, kBytes);
    if constexpr (kAddsRows<G>) {
      to += uint64_t{static_cast<uint32_t>(params_.out_row_stride_bytes)} *
            static_cast<uint32_t>(__shfl_sync(~0U, target_.x, token - kFlippedTokens));
    }
#pragma unroll
    for (int line = 0; line < G::kChannels * kBytes / 128; ++line) {
      const int channel = (line * 8 + thread.lane % 8) * 16 / kBytes;
      const bool wanted =
          token < work_.tokens && work_.channel_tile * G::kChannels + channel < params_.channels;
      uint4 piece = ptx::load_shared16(staged(thread.warp, group, channel / 8));
      if constexpr (G::kKind.quantizes_groups) {
        const uint4 next = ptx::load_shared16(staged(thread.warp, group, channel / 8 + 1));
        const stages::RawFloats<G::kKind.out, stages::kChunkValues> raw{
            {piece.x, piece.y, piece.z, piece.w, next.x, next.y, next.z, next.w}};
        const float scale =
            Group::choose_scale(stages::max_over_lanes(stages::measure_narrow(raw), 8), {}).factor;
        if (thread.lane % 8 == 0) store_group_scale<G>(params_, work_, token, line, scale);
        piece = __builtin_bit_cast(uint4, stages::encode_quotients<Group>(raw, scale));
      }
      if (wanted) put_run<G>(to + channel * kBytes, piece);
    }
  }

  const GemmParams& params_;
  Work work_;
  const BatchNumbers& numbers_;
  int2 target_{};  // of the tail's token that has the lane's number
};

}  // namespace narrowmm
