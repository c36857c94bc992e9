// INT4 with a zero point beside each scale, as AWQ and GPTQ store it: (code - zero point) * scale.
#pragma once

#include "numerics/formats/int4.h"

namespace narrowmm::formats {

template <class ScaleType>
struct Int4ZeroPointTrait : Int4Trait<ScaleType> {
  using Symmetric = Int4Trait<ScaleType>;
  static constexpr bool kHasZeroPoints = true;
  static constexpr bool kHasPacked8 = false;
  static constexpr FormatSet kTokens = kSixteenBitTokens;
  static constexpr int kPackedZeroPointBytes = 1;
  static constexpr int kPackedScaleBytes = Symmetric::kPackedScaleBytes + kPackedZeroPointBytes;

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

#ifdef __CUDA_ARCH__
  // The zero point takes the place of the 8 that is subtracted anyway, so a weight costs no more.
  template <Format kElement>
  static void decode_chunk(uint2 words, ChunkScales stored, uint32_t exponent, uint32_t* out) {
    const uint32_t offsets = mask_and_flip(stored.zero_points * 0x1001U, 0xF000FU,
                                           kIntegerAnchor<kElement> | 0x80008000U);
    Symmetric::template decode_about<kElement>(offsets, words, stored, exponent, out);
  }
#endif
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
