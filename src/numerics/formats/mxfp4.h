// E2M1 with one E8M0 scale per 1 x 32.
#pragma once

#include "numerics/packed_words.h"

namespace narrowmm::formats {

struct Mxfp4 : MxTrait<E2M1>, E2M1Words {
  static constexpr Format kFormat = Format::kMxfp4;
  static constexpr const char* kName = "mxfp4";
  static constexpr FormatSet kTokens =
      kSixteenBitTokens.with(Format::kFp8Row, Format::kFp8Group, Format::kMxfp8, kFormat);
  static constexpr ScaleSearch kSearch = {-1, 0, 1};
  static constexpr int kPackedScaleBytes = 2;
  static constexpr bool kHasPacked8 = true;
  // How far below the row exponent a block can be and still fit E4M3 exactly.
  static constexpr uint32_t kPacked8Range = 11;

  // Packed scales are relative to the largest scale of a block that has values. A zero block may
  // lie above that, so the difference wraps round.
  static constexpr uint32_t exponent_key(uint32_t scale, bool has_values) {
    return has_values || scale == E8M0::kNan ? 256 + scale : scale;
  }
  static constexpr bool holds_scale(uint32_t scale, bool has_values, uint32_t exponent,
                                    Layout layout) {
    return layout != Layout::kPacked8 || !has_values || exponent == E8M0::kNan ||
           scale + kPacked8Range >= exponent;
  }
  // Half of 2^(1 - 24), see decode_chunk(), is the least FP16 number.
  static constexpr bool kMaySpread = true;
  static constexpr bool fits_fp16(uint32_t scale, bool has_values, uint32_t exponent) {
    return !has_values || exponent == E8M0::kNan || scale + 24 >= exponent;
  }
  static constexpr uint32_t pack_scale(uint32_t scale, uint32_t exponent, Layout layout) {
    if (exponent == E8M0::kNan) return scale;
    if (layout == Layout::kPacked8) return (scale + kPacked8Range - exponent) % 256;
    return (scale + 254 - exponent) % 255;
  }
  static constexpr uint32_t unpack_scale(uint32_t stored, uint32_t exponent, Layout layout) {
    if (exponent == E8M0::kNan) return stored;
    if (layout == Layout::kPacked8) return (stored + exponent - kPacked8Range) % 256;
    return (stored + exponent + 1) % 255;
  }

#ifdef __CUDA_ARCH__
  template <Format kElement>
  static float row_factor(uint32_t exponent) {
    return E8M0::decode(exponent) * (kElement == Format::kFp8 ? 0x1p-6F : 0.5F);
  }

  // A block d below the row exponent decodes to code * 2^(1 - d), or 2^(6 - d) in E4M3.
  template <Format kElement>
  static void decode_chunk(uint2 words, ChunkScales stored, uint32_t /*exponent*/, uint32_t* out) {
    const uint32_t scales = stored.low;
    if constexpr (kElement == Format::kFp8) {
      decode_fp8(words.x, scales & 255, out);
      decode_fp8(words.y, scales >> 8, out + 2);
    } else {
      uint32_t pair = pick_bytes(scales, 0, 0x4140) << 7;
      if constexpr (kElement == Format::kFp16) {
        pair = Pair<kElement>::of(from_bits(pair << 16) * 0x1p-112F,
                                  from_bits(pair & 0xFFFF0000U) * 0x1p-112F);
      }
#pragma unroll
      for (int i = 0; i < 8; ++i) {
        out[i] = Pair<kElement>::multiply(tiny_pair<kElement>(i < 4 ? words.x : words.y, i % 4),
                                          both_halves(pair, i / 4));
      }
    }
  }

  // Magnitudes index a table of eight E4M3 codes, to whose exponents the block's has been added.
  static void decode_fp8(uint32_t word, uint32_t scale, uint32_t* out) {
    const uint32_t low = 0x14100800U + scale * 0x08080800U;
    const uint32_t high = 0x24201C18U + scale * 0x08080808U;
    const uint32_t magnitudes = word & 0x77777777U;
    out[0] = pick_bytes(low, high, magnitudes) | (word & 0x80808080U);
    out[1] = pick_bytes(low, high, magnitudes >> 16) | ((word << 4) & 0x80808080U);
  }
#endif
};

}  // namespace narrowmm::formats
