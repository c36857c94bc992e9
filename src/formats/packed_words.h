// How a packed word holds eight 4-bit codes. `codes` has weight i at bits 4i to 4i + 3.
//
// A format that is packed provides, besides kPackedScaleBytes:
//   pack_word(codes, layout), unpack_word(word, layout)
//   exponent_key(scale, has_values)   the row exponent is the low byte of the largest key over the
//                                     row's blocks; has_values means that a code is not +-0
//   holds_scale(scale, has_values, exponent, layout)   if any block fails, the exponent is 255
//   pack_scale(scale, exponent, layout), unpack_scale(stored, exponent, layout)
// Padding takes code 0, a stored scale of 0 and exponent_key(0, false).
#pragma once

#include "formats/trait.h"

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
