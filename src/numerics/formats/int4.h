// Two's complement INT4 with one scale per 1 x 32, 64 or 128, or per row.
#pragma once

#include "numerics/packed_words.h"

namespace narrowmm::formats {

template <class ScaleType>
struct Int4Trait : Trait<Signed4, ScaleType>, UnchangedScales {
  static constexpr const char* kFamily = "int4";
  static constexpr int kGroupSize = 32;  // the default, and always that of packed scales
  static constexpr bool kGroupSizeVaries = true;
  static constexpr bool kHasQuantizer = false;
  static constexpr bool kDecodeRounds = true;
  static constexpr bool kHasPacked8 = true;
  static constexpr FormatSet kTokens = kSixteenBitTokens.with(Format::kFp8, Format::kFp8Row);
  static constexpr int kPackedScaleBytes = 2 * ScaleType::kBits / 8;

  // A word holds value + 8, with the two weights of an MMA register 16 bits apart:
  //
  //   bits    31..28  27..24  23..20  19..16 | 15..12  11..8  7..4  3..0
  //   weight     7       5       3       1   |    6      4      2     0
  //
  // In kPacked8, byte i has weight i's sign in bit 7 and weight 4 + i's in bit 3. Weight i's other
  // bits are the lowest three, and weight 4 + i's are bits 6 to 4. They hold the magnitude, less
  // one if the weight is negative.
  static constexpr int code_bit(int weight) { return weight % 2 * 16 + weight / 2 * 4; }
  static constexpr uint32_t pack_word(uint32_t codes, Layout layout) {
    uint32_t word = 0;
    for (int i = 0; i < 8; ++i) {
      const uint32_t code = (codes >> 4 * i) & 15;
      const uint32_t byte = ((code ^ code / 8 * 7) & 7) << i / 4 * 4 | code / 8 << (7 - i / 4 * 4);
      word |= layout == Layout::kPacked8 ? byte << i % 4 * 8 : (code ^ 8) << code_bit(i);
    }
    return word;
  }
  static constexpr uint32_t unpack_word(uint32_t word, Layout layout) {
    uint32_t codes = 0;
    for (int i = 0; i < 8; ++i) {
      const uint32_t byte = word >> i % 4 * 8;
      const uint32_t in_fp8 = ((byte >> i / 4 * 4) & 7) ^ ((byte >> (7 - i / 4 * 4)) & 1) * 15;
      codes |= (layout == Layout::kPacked8 ? in_fp8 : ((word >> code_bit(i)) & 15) ^ 8) << 4 * i;
    }
    return codes;
  }

  // BF16 holds any scale. For FP16 the row's largest is moved to 2^11, where nothing overflows.
  // Scales that are FP16 already are only ever moved down.
  static constexpr bool kFp16Scales = ScaleType::kType == NumberType::kFp16;
  static constexpr uint32_t kUnmoved = E8M0::kOne + 11;
  static constexpr uint32_t exponent_key(uint32_t scale, bool /*has_values*/) {
    if constexpr (kFp16Scales) {
      const uint32_t exponent = (scale >> 10) & 31;
      return exponent == 31 ? E8M0::kNan : at_least(exponent + 112, kUnmoved);
    } else {
      return at_least((scale >> (ScaleType::kBits - 9)) & 255, 16U);
    }
  }
  static float fp16_factor(uint32_t exponent) {
    return power_of_two(static_cast<int>(kUnmoved) - static_cast<int>(exponent));
  }
  static constexpr bool kMaySpread = true;
  static bool fits_fp16(uint32_t scale, bool /*has_values*/, uint32_t exponent) {
    const float magnitude = from_bits(magnitude_bits(ScaleType::decode(scale)));
    return magnitude == 0 || exponent == E8M0::kNan || (kFp16Scales && exponent == kUnmoved) ||
           multiply(magnitude, fp16_factor(exponent)) >= 0x1p-14F;
  }

#ifdef __CUDA_ARCH__
  template <Format kElement>
  static constexpr bool kDecodeReadsExponent = kElement == Format::kFp16;

  template <Format kElement>
  static float row_factor(uint32_t exponent) {
    return kDecodeReadsExponent<kElement> ? E8M0::decode(exponent) * 0x1p-11F : 1.0F;
  }

  template <Format kElement>
  static void decode_chunk(uint2 words, ChunkScales stored, uint32_t exponent, uint32_t* out) {
    if constexpr (kElement == kE4m3Element) {
      decode_fp8(words.x, out);
      decode_fp8(words.y, out + 2);
    } else {
      decode_about<kElement>(kIntegerAnchor<kElement> | 0x80088008U, words, stored, exponent, out);
    }
  }

  // Bare codes: E4M3 cannot take a scale. Its codes up to 15 are that number over kBareFp8Factor.
  static constexpr float kBareFp8Factor = 512;
  static void decode_fp8(uint32_t word, uint32_t* out) {
    out[0] = (word & 0x87878787U) + ((word >> 7) & 0x01010101U);
    out[1] = ((word >> 4) & 0x07070707U) + ((word >> 3) & 0x01010101U) * 0x81;
  }

  // `offsets` is minus what a nibble of zero value reads as under kIntegerAnchor, for each group.
  template <Format kElement>
  static void decode_about(uint32_t offsets, uint2 words, ChunkScales stored, uint32_t exponent,
                           uint32_t* out) {
    using P = Pair<kElement>;
    // A scale with more bits than the MMA's type is a sum of two, so that only the weight rounds.
    constexpr bool kHasRest = ScaleType::kBits == 32 || (kFp16Scales && P::kBf16);
    const float factor = P::kBf16 ? 1.0F : fp16_factor(exponent);
    uint32_t scales = stored.low;
    uint32_t rests = 0;
    if constexpr (kFp16Scales && !P::kBf16) {
      scales = P::multiply(scales, P::of(factor, factor));
    } else if constexpr (kHasRest || !P::kBf16) {
      const float first = scale_of(stored, 0) * factor;
      const float second = scale_of(stored, 1) * factor;
      scales = P::of(first, second);
      if (kHasRest) rests = P::of(first - P::half(scales, 0), second - P::half(scales, 1));
    }
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      const uint32_t word = (i < 4 ? words.x : words.y) >> (i % 4 * 4);
      const uint32_t value = P::add(mask_and_flip(word, 0xF000FU, kIntegerAnchor<kElement>),
                                    both_halves(offsets, i / 4));
      const uint32_t scale = both_halves(scales, i / 4);
      out[i] = kHasRest
                   ? P::multiply_add(value, scale, P::multiply(value, both_halves(rests, i / 4)))
                   : P::multiply(value, scale);
    }
  }

  // With these and the exponent kUnmoved, decode_chunk() gives bare codes.
  static ChunkScales with_unit_scales(ChunkScales stored) {
    const uint32_t ones = ScaleType::kBits == 32 ? 0x3F800000U : Halves::power_of_two(0);
    return {ones, ones, stored.zero_points};
  }

 private:
  using Halves = Pair<kFp16Scales ? Format::kFp16 : Format::kBf16>;

  static float scale_of(ChunkScales stored, int group) {
    if constexpr (ScaleType::kBits == 32) return from_bits(group == 0 ? stored.low : stored.high);
    return Halves::half(stored.low, group);
  }
#endif
};

struct Int4 : Int4Trait<BFloat16> {
  static constexpr Format kFormat = Format::kInt4;
  static constexpr const char* kName = "int4";
  static constexpr bool kHasQuantizer = true;
  static constexpr ScaleSearch kSearch = {-80, 12, 4};  // 128 codes double a scale

  // The scale that this value alone needs: the codes reach 7 upwards and 8 downwards.
  static uint32_t extent(float x) { return magnitude_bits(divide(x, x > 0 ? 7.0F : 8.0F)); }
  // Codes come from the FP32 scale, which is rounded to BF16 afterwards.
  static BlockScale choose_scale(uint32_t extent, GlobalScale /*global*/) {
    if (extent == 0) return {0, 0};
    const float scale = from_bits(extent < kInfinityBits ? extent : kNanBits);
    return {BFloat16::encode(scale), at_most(divide(1.0F, scale), kLargestFloat)};
  }
};

struct Int4Fp16 : Int4Trait<Float16> {
  static constexpr Format kFormat = Format::kInt4Fp16;
  static constexpr const char* kName = "int4_fp16";
};

struct Int4Fp32 : Int4Trait<Float32> {
  static constexpr Format kFormat = Format::kInt4Fp32;
  static constexpr const char* kName = "int4_fp32";
};

}  // namespace narrowmm::formats
