// Two's complement INT4 with one scale per 1 x 32, 64 or 128, or per row.
#pragma once

#include "numerics/packed_words.h"

namespace narrowmm::formats {

template <class ScaleType, bool kWithZeroPoints = false>
struct Int4Trait : Trait<Signed4, ScaleType>, UnchangedScales {
  static constexpr const char* kFamily = "int4";
  static constexpr int kGroupSize = 32;  // the default, and that of packed blocks unless long
  static constexpr bool kGroupSizeVaries = true;
  static constexpr bool kHasZeroPoints = kWithZeroPoints;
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
  // In kPacked8, byte i has weight i below weight 4 + i. The lowest bit of each is its sign, and
  // the others hold its magnitude, less one if it is negative.
  static constexpr int code_bit(int weight) { return weight % 2 * 16 + weight / 2 * 4; }
  static constexpr int fp8_code_bit(int weight) { return weight % 4 * 8 + weight / 4 * 4; }
  static constexpr uint32_t pack_word(uint32_t codes, Layout layout) {
    uint32_t word = 0;
    for (int i = 0; i < 8; ++i) {
      const uint32_t code = (codes >> 4 * i) & 15;
      const uint32_t in_fp8 = (code << 1 & 15) ^ code / 8 * 15;
      word |= layout == Layout::kPacked8 ? in_fp8 << fp8_code_bit(i) : (code ^ 8) << code_bit(i);
    }
    return word;
  }
  static constexpr uint32_t unpack_word(uint32_t word, Layout layout) {
    uint32_t codes = 0;
    for (int i = 0; i < 8; ++i) {
      const uint32_t nibble = (word >> fp8_code_bit(i)) & 15;
      const uint32_t in_fp8 = nibble >> 1 ^ nibble % 2 * 15;
      codes |= (layout == Layout::kPacked8 ? in_fp8 : ((word >> code_bit(i)) & 15) ^ 8) << 4 * i;
    }
    return codes;
  }

  // For FP16 the row's largest scale is moved to 2^11, where nothing overflows. Scales that are
  // FP16 already are only ever moved down.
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
  // FP16 scales have more bits than BF16 and little range: see decode_in_two_factors().
  template <Format kElement>
  static constexpr bool kTakesTwoFactors = kFp16Scales&& kElement == Format::kBf16;

  // BF16 holds eight times a BF16 scale, so one multiply-add gives a weight, rounded once. Scales
  // are first moved as far up as the row allows, because the nibbles read as tiny numbers.
  template <Format kElement>
  static constexpr bool kTakesOneStep =
      ScaleType::kType == NumberType::kBf16&& kElement == Format::kBf16 && !kHasZeroPoints;
  static int headroom(uint32_t exponent) { return min(max(254 - int(exponent), 7), 127); }

  template <Format kElement>
  static constexpr bool kDecodeReadsExponent = kElement == Format::kFp16 || kTakesOneStep<kElement>;

  template <Format kElement>
  static float row_factor(uint32_t exponent) {
    if constexpr (kTakesTwoFactors<kElement>) return 0x1p22F;
    if constexpr (kTakesOneStep<kElement>) return power_of_two(133 - headroom(exponent));
    return kDecodeReadsExponent<kElement> ? E8M0::decode(exponent) * 0x1p-11F : 1.0F;
  }

  template <Format kElement>
  static void decode_chunk(uint2 words, ChunkScales stored, uint32_t exponent, uint32_t* out) {
    if constexpr (kTakesTwoFactors<kElement>) {
      decode_in_two_factors(words, stored, out);
    } else if constexpr (kTakesOneStep<kElement>) {
      using P = Pair<kElement>;
      const uint32_t factors = P::multiply(stored.low, P::power_of_two(headroom(exponent)));
      multiply_exactly<kElement>(words, stored, factors, P::multiply(factors, P::power_of_two(-4)),
                                 out);
    } else {
      decode_anchored<kElement>(words, stored, exponent, out);
    }
  }

  // What the rounding left out of `rounded`, the i-th pair of BF16 weights from decode_chunk().
  static uint32_t rest_of(uint32_t rounded, uint2 words, ChunkScales stored, uint32_t exponent,
                          int i) {
    using P = Pair<Format::kBf16>;
    const float inverse = kTakesOneStep<Format::kBf16> ? power_of_two(headroom(exponent) - 133)
                                                       : 1 / row_factor<Format::kBf16>(0);
    const auto [scales, rests] = split_scales<Format::kBf16>(stored, inverse);
    const uint32_t value = anchored_pair<Format::kBf16>(words, stored, i);
    const uint32_t most = P::multiply_add(value, both_halves(scales, i / 4), rounded ^ 0x80008000U);
    return P::multiply_add(value, both_halves(rests, i / 4), most);
  }

  // For scales that are applied to sums: code - zero point, over kBareFactor.
  template <Format kElement>
  static constexpr float kBareFactor =
      kElement == kE4m3Element ? 256 : 1 << (Pair<kElement>::kMantissaBits - 1);

  template <Format kElement>
  static void decode_bare(uint2 words, ChunkScales stored, uint32_t* out) {
    if constexpr (kElement == kE4m3Element) {
      // Adding the sign to a nibble gives twice the magnitude. E4M3 reads codes up to 16 as that
      // number over 512.
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const uint32_t word = (i < 2 ? words.x : words.y) >> i % 2 * 4;
        out[i] = (word & 0x0F0F0F0FU) + (word & 0x01010101U) * 0x81;
      }
    } else {
      using P = Pair<kElement>;
      multiply_exactly<kElement>(words, stored, P::power_of_two(P::kBias),
                                 P::power_of_two(P::kBias - 4), out);
    }
  }

  // Two long blocks' scales as those of a chunk's two groups, so that both are prepared at once.
  static ChunkScales paired(ChunkScales first, ChunkScales second) {
    return {ScaleType::kBits == 32 ? first.low : pick_bytes(first.low, second.low, 0x5410),
            second.low, (first.zero_points & 15) | (second.zero_points & ~15U)};
  }

  static float scale_of(ChunkScales stored, int group) {
    if constexpr (ScaleType::kBits == 32) return from_bits(group == 0 ? stored.low : stored.high);
    return Pair < kFp16Scales ? Format::kFp16 : Format::kBf16 > ::half(stored.low, group);
  }

 private:
  // The nibble that stands for zero in each group, in a half each, XORed with `flip`.
  static uint32_t zero_nibbles(ChunkScales stored, uint32_t flip) {
    if constexpr (kHasZeroPoints)
      return mask_and_flip(stored.zero_points * 0x1001U, 0xF000FU, flip);
    return 0x80008U ^ flip;
  }

  // A half's low byte reads as a multiple of the type's least number. This gives (nibble - zero) *
  // that number * the group's factor, if the type holds the zero's share. The high nibble of a byte
  // takes the factor's sixteenth in place of a shift.
  template <Format kElement>
  static void multiply_exactly(uint2 words, ChunkScales stored, uint32_t factors,
                               uint32_t sixteenths, uint32_t* out) {
    using P = Pair<kElement>;
    const uint32_t offsets = P::multiply(zero_nibbles(stored, 0x80008000U), factors);
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      const uint32_t bytes = (i < 4 ? words.x : words.y) >> (i % 4 / 2 * 8);
      out[i] = P::multiply_add(bytes & (0xF000FU << i % 2 * 4),
                               both_halves(i % 2 == 0 ? factors : sixteenths, i / 4),
                               both_halves(offsets, i / 4));
    }
  }

  // Both groups' scales times `factor`, each as a sum of two.
  template <Format kElement>
  static uint2 split_scales(ChunkScales stored, float factor) {
    using P = Pair<kElement>;
    const float first = scale_of(stored, 0) * factor;
    const float second = scale_of(stored, 1) * factor;
    const uint32_t heads = P::of(first, second);
    return {heads, P::of(first - P::half(heads, 0), second - P::half(heads, 1))};
  }

  // The chunk's i-th pair of codes, less their zero point.
  template <Format kElement>
  static uint32_t anchored_pair(uint2 words, ChunkScales stored, int i) {
    const uint32_t word = (i < 4 ? words.x : words.y) >> (i % 4 * 4);
    const uint32_t offsets = zero_nibbles(stored, kIntegerAnchor<kElement> | 0x80008000U);
    return Pair<kElement>::add(mask_and_flip(word, 0xF000FU, kIntegerAnchor<kElement>),
                               both_halves(offsets, i / 4));
  }

  template <Format kElement>
  static void decode_anchored(uint2 words, ChunkScales stored, uint32_t exponent, uint32_t* out) {
    using P = Pair<kElement>;
    // A scale with more bits than the MMA's type is a sum of two, so that only the weight rounds.
    constexpr bool kHasRest = ScaleType::kBits == 32;
    const float factor = P::kBf16 ? 1.0F : fp16_factor(exponent);
    const auto [scales, rests] = kFp16Scales ? uint2{P::multiply(stored.low, P::of(factor, factor))}
                                 : P::kBf16 && !kHasRest ? uint2{stored.low}
                                                         : split_scales<kElement>(stored, factor);
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      const uint32_t value = anchored_pair<kElement>(words, stored, i);
      const uint32_t scale = both_halves(scales, i / 4);
      out[i] = kHasRest
                   ? P::multiply_add(value, scale, P::multiply(value, both_halves(rests, i / 4)))
                   : P::multiply(value, scale);
    }
  }

  // scale = head * (1 + tail), where the head is the scale rounded to four bits. BF16 holds
  // (nibble - zero) * head exactly, so one multiply-add gives that, and a second the weight,
  // rounded once. The tail is at most 1/16, and so keeps the scale to 2^-13.
  //
  // Heads are taken 2^111 times, which is the most that fits, and their sixteenths 2^107 times.
  // That also gives a scale of zero a head to divide by, and a tail of -1.
  static void decode_in_two_factors(uint2 words, ChunkScales stored, uint32_t* out) {
    using P = Pair<Format::kBf16>;
    uint32_t head_bits[2];
    float small_tails[2];
#pragma unroll
    for (int group = 0; group < 2; ++group) {
      const float scale = scale_of(stored, group);
      head_bits[group] = (to_bits(scale) + (107U << 23 | 1U << 19)) & 0xFFF00000U;
      small_tails[group] =
          __fmaf_rn(scale, quick_reciprocal(from_bits(head_bits[group])), -0x1p-107F);
    }
    const uint32_t tails = P::multiply(P::of(small_tails[0], small_tails[1]), P::power_of_two(107));
    const uint32_t sixteenths = pick_bytes(head_bits[0], head_bits[1], 0x7632);
    multiply_exactly<Format::kBf16>(words, stored, P::multiply(sixteenths, P::power_of_two(4)),
                                    sixteenths, out);
#pragma unroll
    for (int i = 0; i < 8; ++i) out[i] = P::multiply_add(out[i], both_halves(tails, i / 4), out[i]);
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
