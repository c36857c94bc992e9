// Two's complement INT4 with one BF16 scale per 1 x 32, 64 or 128, and no zero point.
#pragma once

#include "numerics/packed_words.h"

namespace narrowmm::formats {

struct Int4 : Trait<Signed4, BFloat16>, UnchangedScales {
  static constexpr Format kFormat = Format::kInt4;
  static constexpr const char* kName = "int4";
  static constexpr int kGroupSize = 32;  // the default, and always that of packed scales
  static constexpr bool kGroupSizeVaries = true;
  static constexpr int kPackedScaleBytes = 4;

  // The scale that this value alone needs: the codes reach 7 upwards and 8 downwards.
  static uint32_t extent(float x) { return magnitude_bits(divide(x, x > 0 ? 7.0F : 8.0F)); }
  // Codes come from the FP32 scale, which is rounded to BF16 afterwards.
  static BlockScale choose_scale(uint32_t extent, GlobalScale /*global*/) {
    if (extent == 0) return {0, 0};
    const float scale = from_bits(extent < kInfinityBits ? extent : kNanBits);
    return {BFloat16::encode(scale), at_most(divide(1.0F, scale), kLargestFloat)};
  }

  // A word holds value + 8, with the two weights of an MMA register 16 bits apart:
  //
  //   bits    31..28  27..24  23..20  19..16 | 15..12  11..8  7..4  3..0
  //   weight     7       5       3       1   |    6      4      2     0
  static constexpr int code_bit(int weight) { return weight % 2 * 16 + weight / 2 * 4; }
  static constexpr uint32_t pack_word(uint32_t codes, Layout /*layout*/) {
    uint32_t word = 0;
    for (int i = 0; i < 8; ++i) word |= ((codes >> 4 * i) & 15) << code_bit(i);
    return word ^ 0x88888888U;
  }
  static constexpr uint32_t unpack_word(uint32_t word, Layout /*layout*/) {
    uint32_t codes = 0;
    for (int i = 0; i < 8; ++i) codes |= ((word >> code_bit(i)) & 15) << 4 * i;
    return codes ^ 0x88888888U;
  }
  static constexpr uint32_t exponent_key(uint32_t scale, bool /*has_values*/) {
    return at_least((scale >> 7) & 255, 16U);
  }

#ifdef __CUDA_ARCH__
  // BF16 holds any scale. For FP16 the row's largest is moved to 2^11, where nothing overflows.
  template <Format kElement>
  static constexpr bool kDecodeReadsExponent = kElement == Format::kFp16;

  template <Format kElement>
  static float row_factor(uint32_t exponent) {
    return kDecodeReadsExponent<kElement> ? E8M0::decode(exponent) * 0x1p-11F : 1.0F;
  }

  template <Format kElement>
  static void decode_chunk(uint2 words, uint32_t scales, uint32_t exponent, uint32_t* out) {
    using P = Pair<kElement>;
    constexpr uint32_t kAnchor = kIntegerAnchor<kElement>;
    if constexpr (kDecodeReadsExponent<kElement>) {
      const float inverse = power_of_two(138 - static_cast<int>(exponent));
      scales = P::of(from_bits(scales << 16) * inverse, from_bits(scales & 0xFFFF0000U) * inverse);
    }
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      const uint32_t word = (i < 4 ? words.x : words.y) >> (i % 4 * 4);
      const uint32_t value = P::add(mask_and_flip(word, 0xF000FU, kAnchor), kAnchor | 0x80088008U);
      out[i] = P::multiply(value, both_halves(scales, i / 4));
    }
  }
#endif
};

}  // namespace narrowmm::formats
