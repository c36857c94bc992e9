// E4M3 with one FP32 scale per matrix.
#pragma once

#include "numerics/formats/trait.h"

namespace narrowmm::formats {

struct Fp8 : Fp8Trait<NoScale> {
  static constexpr Format kFormat = Format::kFp8;
  static constexpr const char* kName = "fp8";
  static constexpr FormatSet kTokens = kSixteenBitTokens.with(kFormat);
  static constexpr Format kNaturalTokens = kFormat;
  static constexpr Fp8Scaling kFp8Scaling = Fp8Scaling::kTensor;
  static constexpr bool kHasGlobalScale = true;

  static GlobalScale measure_global_scale(uint32_t extent) {
    return GlobalScale::from_decode(scale_for(extent, 0).factor);
  }
  static BlockScale choose_scale(uint32_t /*extent*/, GlobalScale global) {
    return {0, global.decode};
  }
};

}  // namespace narrowmm::formats
