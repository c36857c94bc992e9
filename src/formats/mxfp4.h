// E2M1 with one E8M0 scale per 1 x 32.
#pragma once

#include "formats/packed_words.h"

namespace narrowmm::formats {

struct Mxfp4 : MxTrait<E2M1>, E2M1Words {
  static constexpr Format kFormat = Format::kMxfp4;
  static constexpr const char* kName = "mxfp4";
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
};

}  // namespace narrowmm::formats
