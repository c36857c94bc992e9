// How a packed word holds eight 4-bit codes. `codes` has weight i at bits 4i to 4i + 3.
//
// A format that is packed provides, besides kPackedScaleBytes:
//   pack_word(codes, layout), unpack_word(word, layout)
//   exponent_key(scale, has_values)   the row exponent is the low byte of the largest key over the
//                                     row's blocks; has_values means that a code is not +-0
//   holds_scale(scale, has_values, exponent, layout)   if any block fails, the exponent is 255
//   pack_scale(scale, exponent, layout), unpack_scale(stored, exponent, layout)
//   kMaySpread, and if so fits_fp16(scale, has_values, exponent)   if any block fails, the row is
//                                     marked as spread
// Padding takes code 0, a stored scale of 0 and exponent_key(0, false).
#pragma once

#include "numerics/formats/trait.h"
#include "numerics/pairs.h"

namespace narrowmm::formats {

// In kPacked16, a word holds four pairs: weights 2r and 2r + 1 are the halves of pair r. In BF16 a
// half is a sign at bit 15 and a magnitude at bits 8 to 6. Three pairs are stored in that form,
// rotated by 3r bits, so that a rotation and a mask restore them. The last fills the bits that
// remain, from where one multiplication moves them all. With s for a sign and m for a magnitude:
//
//   bit     15  14..12  11..9  8..6  5   4          3   2   1..0
//   pair    s0  m2      m1     m0    s2  m3's last  s3  s1  m3's first two
//
// In kPacked8 the magnitudes keep their places. Weight i's sign is the top bit of byte i, and
// weight 4 + i's is bit 3 of that byte.
struct E2M1Words {
  static constexpr uint32_t kSigns = 0x80008000U;
  static constexpr uint32_t kBf16Bits = kSigns | 0x1C001C0U;

  static constexpr uint32_t rotated_left(uint32_t word, int bits) {
    return word << (bits & 31) | word >> (-bits & 31);
  }
  // Has pair r at kBf16Bits, among other bits.
  static constexpr uint32_t placed_pair(uint32_t word, int r) {
    return r < 3 ? rotated_left(word, -3 * r) : (word & 0x1B001BU) * (1 << 2 | 1 << 7 | 1 << 12);
  }
  static constexpr uint32_t stored_pair(uint32_t pair, int r) {
    return r < 3 ? rotated_left(pair, 3 * r)
                 : (pair >> 2 & 0x100010U) | (pair >> 7 & 0x30003U) | (pair >> 12 & 0x80008U);
  }
  static constexpr int fp8_sign_bit(int weight) { return weight % 4 * 8 + (weight < 4 ? 7 : 3); }

  static constexpr uint32_t pack_word(uint32_t codes, Layout layout) {
    uint32_t word = 0;
    if (layout == Layout::kPacked8) {
      for (int i = 0; i < 8; ++i) word |= (codes >> (4 * i + 3) & 1) << fp8_sign_bit(i);
      return word | (codes & 0x77777777U);
    }
    for (int r = 0; r < 4; ++r) {
      const uint32_t two = (codes >> 8 * r & 255) * 0x1001U;
      word |= stored_pair((two & 0x70007U) << 6 | (two & 0x80008U) << 12, r);
    }
    return word;
  }
  static constexpr uint32_t unpack_word(uint32_t word, Layout layout) {
    uint32_t codes = 0;
    if (layout == Layout::kPacked8) {
      for (int i = 0; i < 8; ++i) codes |= (word >> fp8_sign_bit(i) & 1) << (4 * i + 3);
      return codes | (word & 0x77777777U);
    }
    for (int r = 0; r < 4; ++r) {
      const uint32_t pair = placed_pair(word, r);
      const uint32_t two = (pair >> 6 & 0x70007U) | (pair >> 12 & 0x80008U);
      codes |= ((two | two >> 12) & 255) << 8 * r;
    }
    return codes;
  }

#ifdef __CUDA_ARCH__
  // Pair r of a kPacked16 word, times 2^(1 - bias).
  template <Format kElement>
  static uint32_t tiny_pair(uint32_t word, int r) {
    const uint32_t pair = placed_pair(word, r);
    if constexpr (Pair<kElement>::kBf16) return pair & kBf16Bits;
    const uint32_t magnitudes = r == 1 || r == 2 ? placed_pair(word, r - 1) : pair << 3;
    return mask_and_flip(magnitudes, 0x70007U << kE2M1Bit<kElement>, pair & kSigns);
  }

  template <Format kElement>
  static constexpr bool kDecodeReadsExponent = false;
#endif
};

// For formats whose scales are packed as they are.
struct UnchangedScales {
  static constexpr bool holds_scale(uint32_t /*scale*/, bool /*has_values*/, uint32_t /*exponent*/,
                                    Layout /*layout*/) {
    return true;
  }
  static constexpr uint32_t pack_scale(uint32_t scale, uint32_t /*exponent*/, Layout /*layout*/) {
    return scale;
  }
  static constexpr uint32_t unpack_scale(uint32_t stored, uint32_t /*exponent*/,
                                         Layout /*layout*/) {
    return stored;
  }
};

}  // namespace narrowmm::formats
