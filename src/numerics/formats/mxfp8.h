// E4M3 with one E8M0 scale per 1 x 32.
#pragma once

#include "numerics/formats/trait.h"

namespace narrowmm::formats {

struct Mxfp8 : MxTrait<E4M3> {
  static constexpr Format kFormat = Format::kMxfp8;
  static constexpr const char* kName = "mxfp8";
  static constexpr FormatSet kTokens = kSixteenBitTokens.with(kFormat);
};

}  // namespace narrowmm::formats
