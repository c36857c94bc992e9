// DeepSeek's weights: E4M3 with one FP32 scale per 128 x 128.
#pragma once

#include "numerics/formats/fp8_group.h"

namespace narrowmm::formats {

struct Fp8Block : Fp8Group {
  static constexpr Format kFormat = Format::kFp8Block;
  static constexpr const char* kName = "fp8_block";
  static constexpr FormatSet kTokens = kSixteenBitTokens.with(Format::kFp8Group);
  static constexpr Format kNaturalTokens = Format::kFp8Group;
  static constexpr Fp8Scaling kFp8Scaling = Fp8Scaling::kBlock;
  static constexpr int kGroupRows = 128;

  static uint32_t extent(float x) { return finite_extent(x); }
};

}  // namespace narrowmm::formats
