// Plain BF16.
#pragma once

#include "numerics/formats/trait.h"

namespace narrowmm::formats {

struct Bf16 : Trait<BFloat16> {
  static constexpr Format kFormat = Format::kBf16;
  static constexpr const char* kName = "bf16";
  static constexpr FormatSet kTokens = FormatSet().with(kFormat);
};

}  // namespace narrowmm::formats
