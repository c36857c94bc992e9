// Tokens' group scales in a stage, where each chunk has a line of them.
#pragma once

#include "cuda/kernels/gemm/ring.cuh"

namespace narrowmm {

// A lane has two tokens out of each group of eight. An interleaved line keeps those of two groups
// together, so that one load fetches them:
//
//   0 1 8 9 | 2 3 10 11 | 4 5 12 13 | 6 7 14 15 | 16 17 24 25 | ...
template <class G>
struct ScaleLines {
  static constexpr bool kInterleaved = G::kGeometry.interleaves_scales;

  static uint32_t address(const Stage<G>& stage, int line) {
    return stage.token_scales() + line * G::kTokens * 4;
  }

  static int token_at(uint32_t place) {
    return kInterleaved ? place / 16 * 16 + place / 2 % 2 * 8 + place / 4 % 4 * 2 + place % 2
                        : place;
  }

  // Fills the lane's scales[group] for the groups in [first, last).
  static void load(float2* scales, const Stage<G>& stage, int line, int first, int last) {
    // Tiles with interleaved lines have no register to keep the lane's offset in.
    const uint32_t from =
        address(stage, line) + (kInterleaved ? Thread().lane % 4 * 16 : lane() % 4 * 8);
#pragma unroll
    for (int group = 0; group < G::kTokens / 8; ++group) {
      if (group < first || group >= last) continue;
      const uint32_t at = from + (kInterleaved ? group / 2 * 64 + group % 2 * 8 : group * 32);
      if (kInterleaved && group % 2 == 0 && group + 1 < last) {
        const uint4 both = ptx::load_shared16(at);
        scales[group] = {__uint_as_float(both.x), __uint_as_float(both.y)};
        scales[group + 1] = {__uint_as_float(both.z), __uint_as_float(both.w)};
      } else if (!kInterleaved || group % 2 == 0 || group == first) {
        scales[group] = __builtin_bit_cast(float2, ptx::load_shared8(at));
      }
    }
  }
};

}  // namespace narrowmm
