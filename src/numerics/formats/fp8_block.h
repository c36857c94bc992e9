// DeepSeek's weights: E4M3 with one FP32 scale per 128 x 128, and the same in smaller blocks.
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

template <int kSide>
struct SmallFp8Block : Fp8Block {
  static constexpr const char* kFamily = Fp8Block::kName;
  static constexpr int kGroupSize = kSide;
  static constexpr int kGroupRows = kSide;
};

struct Fp8Block64 : SmallFp8Block<64> {
  static constexpr Format kFormat = Format::kFp8Block64;
  static constexpr const char* kName = "fp8_block64";
};

struct Fp8Block32 : SmallFp8Block<32> {
  static constexpr Format kFormat = Format::kFp8Block32;
  static constexpr const char* kName = "fp8_block32";
};

}  // namespace narrowmm::formats
