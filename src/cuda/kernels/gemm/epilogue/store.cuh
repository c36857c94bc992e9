// Writes a warp's results. The sums are [channel, token] and the output is [token, channel].
//
// The unit is a batch of four 8 x 8 matrices: all the warp's channels, in runs of 8, by as many
// groups of 8 tokens as that leaves. Matrix i is run i % kRuns of group i / kRuns.
#pragma once

#include "cuda/kernels/gemm/epilogue/targets.cuh"
#include "cuda/kernels/ptx/memory.cuh"
#include "numerics/addressing.h"
#include "numerics/pairs.h"

namespace narrowmm {

// Turns a batch of 16-bit values round, through the warp's staging area.
template <class G>
class Transposer {
 public:
  static constexpr int kRuns = G::kWarpChannels / 8;
  static constexpr int kBatchTokens = 32 / kRuns;

  explicit Transposer(Thread thread = {})
      : write_at_(
            staged(thread, thread.lane / 8 / kRuns * 8 + thread.lane % 8, thread.lane / 8 % kRuns)),
        read_at_(staged(thread, thread.lane / kRuns, thread.lane % kRuns)) {}

  // Lane l gets run l % kRuns of token l / kRuns.
  uint4 transpose(const uint32_t (&pairs)[4]) const {
    __syncwarp();
    ptx::store_matrices_transposed(write_at_, pairs);
    __syncwarp();
    return ptx::load_shared16(read_at_);
  }

 private:
  // 16 bytes, placed so that neither writing nor reading conflicts.
  static uint32_t staged(Thread thread, uint32_t token, uint32_t run) {
    const int slot = token * kRuns + (run ^ token * kRuns / 8 % kRuns);
    return shared_base() + G::kGeometry.staging_at + (thread.warp * 32 + slot) * 16;
  }

  uint32_t write_at_;
  uint32_t read_at_;
};

template <class G>
class TileWriter {
 public:
  static constexpr int kRuns = Transposer<G>::kRuns;
  static constexpr int kBatchTokens = Transposer<G>::kBatchTokens;

  TileWriter(const GemmParams& params, const Work& work, Thread thread = {})
      : transposer_(thread), stride_(params.out_row_stride_bytes) {
    const int token = kVectors ? thread.lane / kRuns : thread.lane % 4 * 2;
    const int channel = G::first_row(thread, kVectors ? thread.lane % kRuns * 8 : thread.lane / 4);
    channels_left_ = params.channels - (work.channel_tile * G::kChannels + channel);
    tokens_left_ = channels_left_ > 0 ? work.tokens - token : 0;
    to_ = tile_address<G>(params, work, token, channel, kBytes);
  }

  // A lane holds two adjacent tokens of one channel in each matrix.
  void store(int first_token, const float2 (&values)[4], const RowTargets<G>& targets) {
    if constexpr (kVectors) {
      store_vectors(first_token, values, targets);
    } else {
#pragma unroll
      for (int i = 0; i < 8; ++i) {
        const int token = first_token + i / 2 / kRuns * 8 + i % 2;
        const int channel = i / 2 % kRuns * 8;
        if (token >= tokens_left_ || channel >= channels_left_) continue;
        formats::store_code<Element>(
            to_ + int64_t{token} * stride_, channel,
            Element::encode(unsaturated(i % 2 == 0 ? values[i / 2].x : values[i / 2].y)));
      }
    }
  }

  // Each batch is written one call late, so that no store waits for shared memory.
  void flush() {
    if (!kVectors || !holds_) return;
    if constexpr (kBytes == 1) {
      *reinterpret_cast<uint2*>(held_to_) = {formats::pick_bytes(held_.x, held_.y, 0x6420),
                                             formats::pick_bytes(held_.z, held_.w, 0x6420)};
    } else {
      put_run<G>(held_to_, held_);
    }
  }

 private:
  using Element = typename formats::TraitOf<G::kKind.out>::Element;
  static constexpr int kBytes = Element::kBits / 8;
  static constexpr bool kVectors = G::kKind.vector_stores;

  // FP8 has no Inf, and its conversion would give the largest finite code.
  static float unsaturated(float value) {
    return kBytes == 1 ? formats::infinity_to_nan(value) : value;
  }

  void store_vectors(int first_token, const float2 (&values)[4], const RowTargets<G>& targets) {
    uint32_t pairs[4];
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      if constexpr (kBytes == 1) {
        pairs[i] = formats::pick_bytes(
            Element::encode_pair(unsaturated(values[i].x), unsaturated(values[i].y)), 0, 0x4140);
      } else {
        pairs[i] = formats::Pair<G::kKind.out>::of(values[i].x, values[i].y);
      }
    }
    const uint4 run = transposer_.transpose(pairs);
    flush();
    held_ = run;
    holds_ = first_token < tokens_left_;
    const uint32_t row =
        kAddsRows<G> ? targets.token(first_token, Thread().lane / kRuns) : first_token;
    held_to_ = to_ + uint64_t{row} * stride_;
  }

  Transposer<G> transposer_;
  uint32_t stride_;
  int tokens_left_;
  int channels_left_;
  char* to_;
  uint4 held_;
  char* held_to_;
  bool holds_ = false;
};

}  // namespace narrowmm
