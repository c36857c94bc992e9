// INT4 with a zero point beside each scale, as AWQ and GPTQ store it: (code - zero point) * scale.
#pragma once

#include "numerics/formats/int4.h"

namespace narrowmm::formats {

template <class ScaleType>
struct Int4ZeroPointTrait : Int4Trait<ScaleType, true> {
  static constexpr bool kHasPacked8 = false;
  static constexpr FormatSet kTokens = kSixteenBitTokens;

  static float decode_zero_point(uint32_t byte) {
    return (byte + 8) % 256 < 16 ? Signed4::decode(byte & 15) : from_bits(kNanBits);
  }

  // A packed byte holds zero point + 8 for each of a chunk's two groups, the first below.
  static constexpr uint32_t pack_zero_point(uint32_t byte, int group) {
    return ((byte + 8) & 15) << 4 * group;
  }
  static constexpr uint32_t unpack_zero_point(uint32_t stored, int group) {
    return (((stored >> 4 * group) & 15) - 8) & 255;
  }
};

struct Int4Zp : Int4ZeroPointTrait<BFloat16> {
  static constexpr Format kFormat = Format::kInt4Zp;
  static constexpr const char* kName = "int4_zp";
};

struct Int4ZpFp16 : Int4ZeroPointTrait<Float16> {
  static constexpr Format kFormat = Format::kInt4ZpFp16;
  static constexpr const char* kName = "int4_zp_fp16";
};

struct Int4ZpFp32 : Int4ZeroPointTrait<Float32> {
  static constexpr Format kFormat = Format::kInt4ZpFp32;
  static constexpr const char* kName = "int4_zp_fp32";
};

}  // namespace narrowmm::formats
