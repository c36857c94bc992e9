// Plain FP32.
#pragma once

#include "numerics/formats/trait.h"

namespace narrowmm::formats {

struct Fp32 : Trait<Float32> {
  static constexpr Format kFormat = Format::kFp32;
  static constexpr const char* kName = "fp32";
  static constexpr FormatSet kTokens = {};
};

}  // namespace narrowmm::formats
