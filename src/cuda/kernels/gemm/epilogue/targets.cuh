// Where a tile's results go: to its own rows, or onto their tokens' sums.
#pragma once

#include "cuda/kernels/gemm/schedule/schedule.cuh"

namespace narrowmm {

template <class G>
inline constexpr bool kAddsRows = G::kKind.adds_rows;

// The address of the tile's channel `channel` in its row `token`; with atomics, in row 0 of all.
template <class G>
char* tile_address(const GemmParams& params, const Work& work, int token, int channel, int bytes) {
  const int row = kAddsRows<G> ? 0 : work.first_token + token;
  return static_cast<char*>(params.out) + work.batch * params.out_batch_stride_bytes +
         int64_t{row} * static_cast<uint32_t>(params.out_row_stride_bytes) +
         int64_t{work.channel_tile * G::kChannels + channel} * bytes;
}

template <class G>
void put_run(char* to, uint4 run) {
  if constexpr (kAddsRows<G>) {
    static_assert(G::kKind.out == Format::kBf16 && G::kKind.vector_stores);
    asm volatile("red.global.add.noftz.v4.bf16x2 [%0], {%1, %2, %3, %4};" ::"l"(to), "r"(run.x),
                 "r"(run.y), "r"(run.z), "r"(run.w));
  } else {
    *reinterpret_cast<uint4*>(to) = run;
  }
}

// The tokens and weights of a tile's rows, which start to load before its main loop. Empty without
// atomics. The whole warp asks, each lane for a row of its own.
template <class G>
class RowTargets {
 public:
  RowTargets(const GemmParams& params, const Work& work) {
    if constexpr (kAddsRows<G>) {
      const Thread thread;
      const auto target = [&](uint32_t row) {
        return params.row_targets + (work.first_token + min(row, work.tokens - 1U));
      };
      if constexpr (G::kTile.flipped) {
        const auto* words =
            reinterpret_cast<const int*>(target(thread.warp * 16 + thread.lane % 16));
        own_[0].x = __ldcg(words + thread.lane / 16);
      } else {
#pragma unroll
        for (int pass = 0; pass < kPasses; ++pass) {
          own_[pass] = __ldcg(reinterpret_cast<const int2*>(target(pass * 32 + thread.lane)));
        }
      }
    }
  }

  // Of row first + offset, within one run of 32 rows. A flipped warp counts only its own 16 rows.
  uint32_t token(int first, int offset) const {
    return __shfl_sync(~0U, own_[first / 32].x, first % 32 + offset);
  }
  float weight(int first, int offset) const {
    if constexpr (!kAddsRows<G>) return 1;
    return __int_as_float(G::kTile.flipped
                              ? __shfl_sync(~0U, own_[0].x, 16 + first + offset)
                              : __shfl_sync(~0U, own_[first / 32].y, first % 32 + offset));
  }

 private:
  static constexpr int kPasses = G::kTile.flipped ? 1 : (G::kTokens + 31) / 32;

  int2 own_[kPasses] = {};
};

}  // namespace narrowmm
