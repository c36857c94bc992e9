// Writes a tile whose channels are one group of each token, quantised. The bits are those of
// quantising the 16-bit results in a second pass.
//
// A warp has an eighth of each group. It keeps its results and leaves their largest magnitudes in
// shared memory, from which one thread for each token chooses the scale.
#pragma once

#include "cuda/kernels/gemm/epilogue/store.cuh"
#include "cuda/kernels/gemm/ring.cuh"
#include "cuda/kernels/quantize/quantize_chunk.cuh"

namespace narrowmm {

template <class G>
class GroupWriter {
 public:
  static constexpr int kRuns = Transposer<G>::kRuns;
  static constexpr int kBatchTokens = Transposer<G>::kBatchTokens;

  GroupWriter(const GemmParams& params, const Work& work) : params_(params), work_(work) {}

  void store(int first_token, const float2 (&values)[4], const RowTargets<G>& /*targets*/) {
    uint32_t pairs[4];
#pragma unroll
    for (int i = 0; i < 4; ++i) pairs[i] = Pair::of(values[i].x, values[i].y);
    runs_[first_token / kBatchTokens] = transposer_.transpose(pairs);
  }

  // Every math warp must call it.
  void flush() const {
    const Thread thread;
    measure(thread);
    ptx::sync_threads<G::kMathThreads>(kMathBarrier);
    choose_scale(thread.warp * 32 + thread.lane);
    ptx::sync_threads<G::kMathThreads>(kMathBarrier);
    write(thread);
  }

 private:
  using Group = formats::TraitOf<formats::kGroupScaledTokens>;
  using Pair = formats::Pair<G::kKind.out>;
  static constexpr int kBatches = G::kTokens / kBatchTokens;
  static_assert(G::kGeometry.holds_groups && Group::kGroupSize == G::kChannels && kRuns == 2);

  // A token has the eight warps' magnitudes in 16 bits each, and apart from those its Divisor.
  static uint32_t magnitudes(uint32_t token) {
    return shared_base() + G::kGeometry.groups_at + token * 16;
  }
  static uint32_t divisor(uint32_t token) { return magnitudes(G::kTokens) + token * 8; }

  // Magnitudes order like integers. Gives the largest of the low halves, and of the high ones.
  static uint32_t largest_of(uint4 pairs, uint32_t mask) {
    return __vmaxu2(__vmaxu2(pairs.x & mask, pairs.y & mask),
                    __vmaxu2(pairs.z & mask, pairs.w & mask));
  }

  void measure(Thread thread) const {
#pragma unroll
    for (int batch = 0; batch < kBatches; batch += 2) {
      const uint32_t first = largest_of(runs_[batch], 0x7FFF7FFFU);
      const uint32_t second = largest_of(runs_[min(batch + 1, kBatches - 1)], 0x7FFF7FFFU);
      // The two lanes of a token take a batch each.
      const uint32_t own = __vmaxu2(formats::pick_bytes(first, second, 0x5410),
                                    formats::pick_bytes(first, second, 0x7632));
      const uint32_t both = __vmaxu2(own, __shfl_xor_sync(~0U, own, 1));
      const uint32_t token = (batch + thread.lane % 2) * kBatchTokens + thread.lane / 2;
      if (batch + 1 < kBatches || thread.lane % 2 == 0)
        ptx::store_shared2(magnitudes(token) + thread.warp * 2, both >> thread.lane % 2 * 16);
    }
  }

  // A scale that is measured over its values and has a floor is always in range for a Divisor.
  void choose_scale(int token) const {
    if (token >= work_.tokens) return;
    const uint32_t pair = largest_of(ptx::load_shared16(magnitudes(token)), ~0U);
    const float largest = Pair::half(max(pair >> 16, pair & 0xFFFF), 0);
    const stages::Divisor chosen(Group::choose_scale(formats::magnitude_bits(largest), {}).factor);
    ptx::store_shared8(divisor(token), __builtin_bit_cast(uint2, chosen));
    params_.out_scales[work_.batch * params_.out_scale_batch_stride +
                       int64_t{work_.first_token + token} * params_.channel_tiles +
                       work_.channel_tile] = chosen.value();
  }

  void write(Thread thread) const {
    const int token = thread.lane / kRuns;
    char* to =
        tile_address<G>(params_, work_, token, G::first_row(thread, thread.lane % kRuns * 8), 1);
    const auto stride = static_cast<uint32_t>(params_.out_row_stride_bytes);
    uint2 divisors[kBatches];
#pragma unroll
    for (int batch = 0; batch < kBatches; ++batch)
      divisors[batch] = ptx::load_shared8(divisor(batch * kBatchTokens + token));
#pragma unroll
    for (int batch = 0; batch < kBatches; ++batch) {
      const int first = batch * kBatchTokens;
      if (batch % 3 == 0 && first >= work_.tokens) break;
      const auto scale = __builtin_bit_cast(stages::Divisor, divisors[batch]);
      const auto encode = [&](uint32_t pair) {
        return Group::Element::encode_pair(scale.quotient(Pair::half(pair, 0)),
                                           scale.quotient(Pair::half(pair, 1)));
      };
      const uint4 run = runs_[batch];
      uint2 codes{formats::pick_bytes(encode(run.x), encode(run.y), 0x5410),
                  formats::pick_bytes(encode(run.z), encode(run.w), 0x5410)};
      ptx::keep(codes.x);  // out of the branch, so that batches overlap
      ptx::keep(codes.y);
      if (first + token < work_.tokens)
        *reinterpret_cast<uint2*>(to + uint64_t{stride} * first) = codes;
    }
  }

  const GemmParams& params_;
  Work work_;
  Transposer<G> transposer_;
  uint4 runs_[kBatches] = {};  // the lane's 8 channels of a token in each batch
};

}  // namespace narrowmm
