// E4M3 with one FP32 scale per row.
#pragma once

#include "numerics/formats/trait.h"

namespace narrowmm::formats {

struct Fp8Row : Fp8Trait<Float32> {
  static constexpr Format kFormat = Format::kFp8Row;
  static constexpr const char* kName = "fp8_row";
  static constexpr FormatSet kTokens = kSixteenBitTokens.with(kFormat);
  static constexpr Format kNaturalTokens = kFormat;
  static constexpr Fp8Scaling kFp8Scaling = Fp8Scaling::kRow;

  static BlockScale choose_scale(uint32_t extent, GlobalScale /*global*/) {
    return scale_for(extent, 0);
  }
};

}  // namespace narrowmm::formats
