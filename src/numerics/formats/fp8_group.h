// DeepSeek's activations: E4M3 with one FP32 scale per 1 x 128.
#pragma once

#include "numerics/formats/trait.h"

namespace narrowmm::formats {

struct Fp8Group : Fp8Trait<Float32> {
  static constexpr Format kFormat = Format::kFp8Group;
  static constexpr const char* kName = "fp8_group";
  static constexpr Fp8Scaling kFp8Scaling = Fp8Scaling::kGroup;
  static constexpr int kGroupSize = 128;

  static BlockScale choose_scale(uint32_t extent, GlobalScale /*global*/) {
    return scale_for(extent, 1e-4F);
  }
};

}  // namespace narrowmm::formats
