// The number types that codes and scales are stored in. A code sits in the low bits of a uint32_t.
// Casts round to nearest, ties to even. The 4- and 8-bit types saturate, Inf too.
#pragma once

#include "numerics/arithmetic.h"

namespace narrowmm::formats {

enum class NumberType : int32_t {
  kNone,
  kFp32,
  kBf16,
  kFp16,
  kE4m3,
  kE2m1,
  kSigned4,
  kSigned8,
  kE8m0
};

// `value` without its low `dropped` bits, rounded to nearest even.
inline uint32_t round_off_bits(uint32_t value, int dropped) {
  return (value + (1U << (dropped - 1)) - 1 + ((value >> dropped) & 1)) >> dropped;
}

// How many steps of 2^step_exponent make `magnitude`, rounded by the adder itself.
inline uint32_t count_steps(uint32_t magnitude, int step_exponent) {
  const float anchor = power_of_two(step_exponent + 23);
  return to_bits(add(from_bits(magnitude), anchor)) - to_bits(anchor);
}

struct Float32 {
  static constexpr NumberType kType = NumberType::kFp32;
  using Storage = uint32_t;
  static constexpr int kBits = 32;
  static float decode(uint32_t code) { return from_bits(code); }
  static uint32_t encode(float x) { return is_nan(x) ? kNanBits : to_bits(x); }
};

struct BFloat16 {
  static constexpr NumberType kType = NumberType::kBf16;
  using Storage = uint16_t;
  static constexpr int kBits = 16;
  static float decode(uint32_t code) { return from_bits(code << 16); }
  static uint32_t encode(float x) {
#ifdef __CUDA_ARCH__
    uint16_t code;
    asm("cvt.rn.bf16.f32 %0, %1;" : "=h"(code) : "f"(x));
    return code;
#else
    return is_nan(x) ? 0x7FFF : round_off_bits(to_bits(x), 16);
#endif
  }
};

struct Float16 {
  static constexpr NumberType kType = NumberType::kFp16;
  using Storage = uint16_t;
  static constexpr int kBits = 16;
  static float decode(uint32_t code) {
#ifdef __CUDA_ARCH__
    float x;
    asm("cvt.f32.f16 %0, %1;" : "=f"(x) : "h"(static_cast<uint16_t>(code)));
    return x;
#else
    const uint32_t magnitude = code & 0x7FFF;
    const uint32_t normal = (magnitude << 13) + ((magnitude >= 0x7C00 ? 224U : 112U) << 23);
    const uint32_t subnormal = to_bits(static_cast<float>(static_cast<int>(magnitude)) * 0x1p-24F);
    return from_bits((magnitude < 0x400 ? subnormal : normal) | (code & 0x8000) << 16);
#endif
  }
  static uint32_t encode(float x) {
#ifdef __CUDA_ARCH__
    uint16_t code;
    asm("cvt.rn.f16.f32 %0, %1;" : "=h"(code) : "f"(x));
    return code;
#else
    const uint32_t magnitude = at_most(magnitude_bits(x), to_bits(65536.0F));
    const uint32_t code = magnitude < to_bits(0x1p-14F)
                              ? count_steps(magnitude, -24)
                              : round_off_bits(magnitude, 13) - (112 << 10);
    return is_nan(x) ? 0x7FFF : code | (to_bits(x) & kSignBit) >> 16;
#endif
  }
};

struct E4M3 {
  static constexpr NumberType kType = NumberType::kE4m3;
  using Storage = uint8_t;
  static constexpr int kBits = 8;
  static constexpr float kLargest = 448;
  static constexpr uint32_t kNan = 0x7F;

  static float decode(uint32_t code) {
    const uint32_t magnitude = code & 0x7F;
    const uint32_t normal = (magnitude << 20) + (120U << 23);
    const uint32_t subnormal = to_bits(static_cast<float>(static_cast<int>(magnitude)) * 0x1p-9F);
    const uint32_t bits = (magnitude < 8 ? subnormal : normal) | (code & 0x80) << 24;
    return from_bits(magnitude == kNan ? kNanBits : bits);
  }
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ >= 890
  static uint32_t encode(float x) { return encode_pair(x, 0.0F); }
  static uint32_t encode_pair(float low, float high) {
    uint16_t codes;
    asm("cvt.rn.satfinite.e4m3x2.f32 %0, %1, %2;" : "=h"(codes) : "f"(high), "f"(low));
    return codes;
  }
#else
  static uint32_t encode(float x) {
    const uint32_t magnitude = at_most(magnitude_bits(x), to_bits(kLargest));
    const uint32_t code = magnitude < to_bits(0x1p-6F) ? count_steps(magnitude, -9)
                                                       : round_off_bits(magnitude, 20) - (120 << 3);
    return is_nan(x) ? kNan : code | (to_bits(x) & kSignBit) >> 24;
  }
  static uint32_t encode_pair(float low, float high) { return encode(low) | encode(high) << 8; }
#endif
};

// 0, 0.5, 1, 1.5, 2, 3, 4, 6; bit 3 negates. NaN casts to +6.
struct E2M1 {
  static constexpr NumberType kType = NumberType::kE2m1;
  using Storage = uint8_t;
  static constexpr int kBits = 4;
  static constexpr float kLargest = 6;

  static float decode(uint32_t code) {
    const uint32_t magnitude = code & 7;
    const uint32_t bits = magnitude < 2 ? magnitude * (126U << 23) : (magnitude + 252) << 22;
    return from_bits(bits | (code & 8) << 28);
  }
  static uint32_t encode(float x) {
    const uint32_t magnitude = at_most(magnitude_bits(x), to_bits(kLargest));
    const uint32_t code = magnitude < to_bits(1.0F) ? count_steps(magnitude, -1)
                                                    : round_off_bits(magnitude, 22) - 252;
    return is_nan(x) ? 7 : code | (to_bits(x) & kSignBit) >> 28;
  }
};

// Two's complement, -8 to 7. NaN casts to 0.
struct Signed4 {
  static constexpr NumberType kType = NumberType::kSigned4;
  using Storage = uint8_t;
  static constexpr int kBits = 4;
  static float decode(uint32_t code) { return static_cast<float>(static_cast<int>(code ^ 8) - 8); }
  static uint32_t encode(float x) {
    const float clamped = is_nan(x) ? 0.0F : at_most(at_least(x, -8.0F), 7.0F);
    return static_cast<uint32_t>(static_cast<int>(round_to_even(clamped))) & 15;
  }
};

// Two's complement, -128 to 127. NaN casts to 0.
struct Signed8 {
  static constexpr NumberType kType = NumberType::kSigned8;
  using Storage = uint8_t;
  static constexpr int kBits = 8;
  static float decode(uint32_t code) {
    return static_cast<float>(static_cast<int>(code ^ 128) - 128);
  }
  static uint32_t encode(float x) {
    const float clamped = is_nan(x) ? 0.0F : at_most(at_least(x, -128.0F), 127.0F);
    return static_cast<uint32_t>(static_cast<int>(round_to_even(clamped))) & 255;
  }
};

// 2^(code - 127). Code 0 is an FP32 subnormal.
struct E8M0 {
  static constexpr NumberType kType = NumberType::kE8m0;
  using Storage = uint8_t;
  static constexpr int kBits = 8;
  static constexpr uint32_t kNan = 255;
  static constexpr uint32_t kOne = 127;

  static float decode(uint32_t code) {
    return from_bits(code == kNan ? kNanBits : at_least(code << 23, 1U << 22));
  }
  // The least power of two that is at least magnitude / largest, without the division.
  static uint32_t encode_ratio_up(uint32_t magnitude, float largest) {
    const int excess = static_cast<int>(magnitude) - static_cast<int>(to_bits(largest));
    if (magnitude >= kInfinityBits) return kNan;
    return static_cast<uint32_t>(at_least(((excess + 0x7FFFFF) >> 23) + 127, 0));
  }
};

// The scale type of a format that has no block scales.
struct NoScale {
  static constexpr NumberType kType = NumberType::kNone;
  using Storage = uint8_t;
  static constexpr int kBits = 0;
  static float decode(uint32_t /*code*/) { return 1; }
};

}  // namespace narrowmm::formats
