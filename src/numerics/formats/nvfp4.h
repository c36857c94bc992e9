// E2M1 with one E4M3 scale per 1 x 16, and one FP32 scale per matrix.
#pragma once

#include "numerics/packed_words.h"

namespace narrowmm::formats {

struct Nvfp4 : Trait<E2M1, E4M3>, E2M1Words {
  static constexpr Format kFormat = Format::kNvfp4;
  static constexpr const char* kName = "nvfp4";
  static constexpr FormatSet kTokens = kSixteenBitTokens.with(kFormat);
  static constexpr bool kHasGlobalScale = true;
  static constexpr int kGroupSize = 16;
  static constexpr ScaleSearch kSearch = {-3, 7, 1};  // 8 codes double a scale
  static constexpr int kPackedScaleBytes = 4;
  static constexpr bool kMaySpread = false;

  static GlobalScale measure_global_scale(uint32_t extent) {
    if (extent == 0) return {};
    const float encode = divide(E4M3::kLargest * E2M1::kLargest, from_bits(extent));
    return GlobalScale::from_encode(at_most(encode, 0x1p126F));
  }
  static BlockScale choose_scale(uint32_t extent, GlobalScale global) {
    if (extent == 0) return {0, 0};
    if (extent >= kInfinityBits) return {E4M3::kNan, from_bits(kNanBits)};
    const uint32_t code =
        E4M3::encode(multiply(from_bits(extent), multiply(global.encode, 1.0F / 6)));
    const float step = multiply(E4M3::decode(code), divide(1.0F, global.encode));
    return {code, at_most(divide(1.0F, step), kLargestFloat)};
  }

  // Scales are unsigned; a row with a negative one is NaN rather than wrong.
  static constexpr uint32_t exponent_key(uint32_t scale, bool /*has_values*/) {
    return scale >= E4M3::kNan ? E8M0::kNan : E8M0::kOne;
  }
  static constexpr bool holds_scale(uint32_t /*scale*/, bool /*has_values*/, uint32_t /*exponent*/,
                                    Layout /*layout*/) {
    return true;
  }

  // A packed scale has five exponent bits and no sign: bits 14 to 7 of the FP16 number
  // scale * 2^7. So none is subnormal, and the kernel decodes them with fewer instructions.
  static constexpr uint32_t pack_scale(uint32_t scale, uint32_t exponent, Layout /*layout*/) {
    if (exponent == E8M0::kNan || scale == 0) return scale;
    if (scale >= 8) return scale + kRebias;
    const uint32_t shift = scale >= 4 ? 1 : scale >= 2 ? 2 : 3;
    return (scale << shift) + kRebias - 8 * shift;
  }
  static constexpr uint32_t unpack_scale(uint32_t stored, uint32_t exponent, Layout /*layout*/) {
    if (exponent == E8M0::kNan || stored == 0) return stored;
    return stored >= kRebias + 8 ? stored - kRebias : (8 + stored % 8) >> (16 - stored / 8);
  }
  static constexpr uint32_t kRebias = 15 * 8;

#ifdef __CUDA_ARCH__
  template <Format kElement>
  static float row_factor(uint32_t exponent) {
    return E8M0::decode(exponent) * 128.0F;
  }

  // Decodes to code * scale / row_factor, which is exact in both 16-bit types.
  template <Format kElement>
  static void decode_chunk(uint2 words, ChunkScales stored, uint32_t /*exponent*/, uint32_t* out) {
    const uint32_t scales = stored.low;
    using P = Pair<kElement>;
    constexpr int kShift = P::kMantissaBits - 3;
    constexpr uint32_t kMask = 0xFF00FFU << kShift;
    uint32_t pairs[2] = {scales << kShift, scales >> (8 - kShift)};  // scales 0 and 2, 1 and 3
#pragma unroll
    for (uint32_t& pair : pairs) {
      // BF16 gets the top of its exponent ORed in, which turns a zero into 2^97. Taking that off
      // again leaves the others as they are: they are at least 2^13 times larger.
      constexpr uint32_t kTop = P::power_of_two(P::kBf16 ? 97 : 0);
      pair = P::kBf16 ? P::add(mask_and_flip(pair, kMask, kTop), kTop | 0x80008000U) : pair & kMask;
    }
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      out[i] = P::multiply(tiny_pair<kElement>(i < 4 ? words.x : words.y, i % 4),
                           both_halves(pairs[i / 2 % 2], i / 4));
    }
  }
#endif
};

#ifdef __CUDA_ARCH__
// The scales are small enough to take most of the codes' power of two, which saves a multiply.
template <Format kElement>
struct UnpackedDecoder<Nvfp4, kElement> {
  using P = Pair<kElement>;
  static constexpr float kRowFactor = 128;
  static uint32_t codes(auto two) { return tiny_adjacent_pair<kElement>(two); }
  static uint32_t scales(uint32_t two) {
    return P::multiply(widen_pair<kElement>(E4M3{}, two), P::power_of_two(P::kBias - 8));
  }
};
#endif

}  // namespace narrowmm::formats
