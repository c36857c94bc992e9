// Two's complement INT8 with one FP32 scale per 1 x 32, 64 or 128, or per row.
#pragma once

#include "numerics/formats/trait.h"

namespace narrowmm::formats {

struct Int8 : Trait<Signed8, Float32> {
  static constexpr Format kFormat = Format::kInt8;
  static constexpr const char* kName = "int8";
  static constexpr int kGroupSize = 128;  // the default
  static constexpr bool kGroupSizeVaries = true;

  static BlockScale choose_scale(uint32_t extent, GlobalScale /*global*/) {
    if (extent >= kInfinityBits) return {kNanBits, from_bits(kNanBits)};
    const float scale = divide(from_bits(extent), 127.0F);
    return {to_bits(scale), at_most(divide(1.0F, scale), kLargestFloat)};
  }
};

}  // namespace narrowmm::formats
