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

// In kPacked16, half h of a word holds weights h, 2 + h, 4 + h and 6 + h, so that one mask and
// shift moves a pair into an MMA register. With s for a sign and m for a magnitude:
//
//   bit     15  14  13  12  11..9  8..6  5..3  2..0
//   pair    s0  s2  s3  s1   m3     m0    m1    m2
//
// In kPacked8 the magnitudes keep their places. Weight i's sign is the top bit of byte i, and
// weight 4 + i's is bit 3 of that byte.
struct E2M1Words {
  static constexpr int magnitude_bit(int weight, Layout layout) {
    if (layout == Layout::kPacked8) return 4 * weight;
    return weight % 2 * 16 + ((0x9036 >> (weight / 2 * 4)) & 15);
  }
  static constexpr int sign_bit(int weight, Layout layout) {
    if (layout == Layout::kPacked8) return weight % 4 * 8 + (weight < 4 ? 7 : 3);
    return weight % 2 * 16 + ((0xDECF >> (weight / 2 * 4)) & 15);
  }

  static constexpr uint32_t pack_word(uint32_t codes, Layout layout) {
    uint32_t word = 0;
    for (int i = 0; i < 8; ++i) {
      word |= ((codes >> 4 * i) & 7) << magnitude_bit(i, layout);
      word |= ((codes >> (4 * i + 3)) & 1) << sign_bit(i, layout);
    }
    return word;
  }
  static constexpr uint32_t unpack_word(uint32_t word, Layout layout) {
    uint32_t codes = 0;
    for (int i = 0; i < 8; ++i) {
      codes |= ((word >> magnitude_bit(i, layout)) & 7) << 4 * i;
      codes |= ((word >> sign_bit(i, layout)) & 1) << (4 * i + 3);
    }
    return codes;
  }

#ifdef __CUDA_ARCH__
  // Pair r of a kPacked16 word, times 2^(1 - bias).
  template <Format kElement>
  static uint32_t tiny_pair(uint32_t word, int r) {
    constexpr uint32_t kSigns = 0x80008000U;
    constexpr uint32_t kMagnitudes = 0x70007U << kE2M1Bit<kElement>;
    const int sign_shift = 15 - sign_bit(2 * r, Layout::kPacked16);
    const int shift = kE2M1Bit<kElement> - magnitude_bit(2 * r, Layout::kPacked16);
    if (shift == sign_shift) return (word << shift) & (kSigns | kMagnitudes);
    if (Pair<kElement>::kBf16 && r == 2) {  // one multiply does both shifts without a collision
      return ((word & 0x40074007U) * 66) & (kSigns | kMagnitudes);
    }
    const uint32_t moved = shift >= 0 ? word << shift : word >> -shift;
    return (moved & kMagnitudes) | ((word << sign_shift) & kSigns);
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
