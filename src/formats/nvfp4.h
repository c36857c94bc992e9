// E2M1 with one E4M3 scale per 1 x 16, and one FP32 scale per matrix.
#pragma once

#include "formats/packed_words.h"

namespace narrowmm::formats {

struct Nvfp4 : Trait<E2M1, E4M3>, E2M1Words, UnchangedScales {
  static constexpr Format kFormat = Format::kNvfp4;
  static constexpr const char* kName = "nvfp4";
  static constexpr bool kHasGlobalScale = true;
  static constexpr int kGroupSize = 16;
  static constexpr int kPackedScaleBytes = 4;

  static GlobalScale measure_global_scale(uint32_t extent) {
    if (extent == 0) return {};
    const float encode = divide(E4M3::kLargest * E2M1::kLargest, from_bits(extent));
    return GlobalScale::from_encode(at_most(encode, 0x1p126F));
  }
  static BlockScale choose_scale(uint32_t extent, GlobalScale global) {
    if (extent == 0) return {0, 0};
    if (extent >= kInfinityBits) return {E4M3::kNan, from_bits(kNanBits)};
    const uint32_t code =
        E4M3::encode(multiply(from_bits(extent), multiply(global.encode, 1.0F / 6)));
    const float step = multiply(E4M3::decode(code), divide(1.0F, global.encode));
    return {code, at_most(divide(1.0F, step), kLargestFloat)};
  }

  static constexpr uint32_t exponent_key(uint32_t scale, bool /*has_values*/) {
    // Scales are unsigned. The decoder drops the sign, so a negative one must not pass for valid.
    return scale == E4M3::kNan || scale > 0x80 ? E8M0::kNan : E8M0::kOne;
  }

#ifdef __CUDA_ARCH__
  template <Format kElement>
  static float row_factor(uint32_t exponent) {
    return E8M0::decode(exponent) * (Pair<kElement>::kBf16 ? 256.0F : 128.0F);
  }

  // Decodes to code * scale / row_factor, which is exact in both 16-bit types.
  template <Format kElement>
  static void decode_chunk(uint2 words, uint32_t scales, uint32_t /*exponent*/, uint32_t* out) {
    using P = Pair<kElement>;
    constexpr int kShift = P::kMantissaBits - 3;
    constexpr uint32_t kMask = 0x7F007FU << kShift;
    // Scales 0 and 2, then 1 and 3, times 2^(7 - bias).
    uint32_t pairs[2] = {(scales << kShift) & kMask, (scales >> (8 - kShift)) & kMask};
#pragma unroll
    for (uint32_t& pair : pairs) {
      pair = P::multiply(pair, P::power_of_two(P::kBias));
      if constexpr (P::kBf16) pair = P::multiply(pair, P::power_of_two(111));
    }
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      out[i] = P::multiply(tiny_pair<kElement>(i < 4 ? words.x : words.y, i % 4),
                           both_halves(pairs[i / 2 % 2], i / 4));
    }
  }
#endif
};

}  // namespace narrowmm::formats
