// Plain FP16.
#pragma once

#include "numerics/formats/trait.h"

namespace narrowmm::formats {

struct Fp16 : Trait<Float16> {
  static constexpr Format kFormat = Format::kFp16;
  static constexpr const char* kName = "fp16";
  static constexpr FormatSet kTokens = FormatSet().with(kFormat);
  static constexpr Format kNaturalTokens = kFormat;
};

}  // namespace narrowmm::formats
