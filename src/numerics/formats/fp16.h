// Plain FP16.
#pragma once

#include "numerics/formats/trait.h"

namespace narrowmm::formats {

struct Fp16 : Trait<Float16> {
  static constexpr Format kFormat = Format::kFp16;
  static constexpr const char* kName = "fp16";
};

}  // namespace narrowmm::formats
