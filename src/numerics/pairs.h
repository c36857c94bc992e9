// Two 16-bit numbers in one register, as the tensor cores take them. Device code only.
//
// A packed format decodes one row of a chunk into MMA registers, in column order, with
//   decode_chunk<kElement>(words, scales, exponent, out)   8 registers, or 4 for FP8
//   row_factor<kElement>(exponent)                         what the epilogue must multiply by
// and says in kDecodeReadsExponent<kElement> if the first needs the row exponent. A format whose
// decoding rounds also has decode_bare<kElement>() and kBareFactor<kElement>, without its scales.
#pragma once

#include "narrowmm/matrix.h"
#include "numerics/elements.h"

#ifdef __CUDA_ARCH__
namespace narrowmm::formats {

// What a row has in a packed chunk beside its codes. Parts that a format lacks are never read.
struct ChunkScales {
  uint32_t low = 0;   // the first four bytes of scales
  uint32_t high = 0;  // the next four
  uint32_t zero_points = 0;
};

template <Format kElement>
struct Pair {
  static constexpr bool kBf16 = kElement == Format::kBf16;
  static constexpr int kMantissaBits = kBf16 ? 7 : 10;
  static constexpr int kBias = kBf16 ? 127 : 15;

  static constexpr uint32_t power_of_two(int exponent) {
    return ((exponent + kBias) << kMantissaBits) * 0x10001U;
  }

  static uint32_t of(float low, float high) {
    uint32_t pair;
    if constexpr (kBf16) {
      asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
    } else {
      asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
    }
    return pair;
  }

  static float half(uint32_t pair, int which) {
    if constexpr (kBf16) return from_bits(which == 0 ? pair << 16 : pair & 0xFFFF0000U);
    return Float16::decode(pair >> 16 * which);
  }

  static uint32_t multiply(uint32_t a, uint32_t b) {
    uint32_t pair;
    if constexpr (!kBf16) {
      asm("mul.rn.f16x2 %0, %1, %2;" : "=r"(pair) : "r"(a), "r"(b));
    } else if constexpr (__CUDA_ARCH__ >= 900) {
      asm("mul.rn.bf16x2 %0, %1, %2;" : "=r"(pair) : "r"(a), "r"(b));
    } else {
      pair = multiply_add(a, b, 0x80008000U);
    }
    return pair;
  }

  static uint32_t multiply_add(uint32_t a, uint32_t b, uint32_t c) {
    uint32_t pair;
    if constexpr (kBf16) {
      asm("fma.rn.bf16x2 %0, %1, %2, %3;" : "=r"(pair) : "r"(a), "r"(b), "r"(c));
    } else {
      asm("fma.rn.f16x2 %0, %1, %2, %3;" : "=r"(pair) : "r"(a), "r"(b), "r"(c));
    }
    return pair;
  }

  static uint32_t add(uint32_t a, uint32_t b) { return multiply_add(a, power_of_two(0), b); }
};

// One half of a pair in both halves. It is free: a multiply can select halves of its operands.
inline uint32_t both_halves(uint32_t pair, int half) {
  uint16_t halves[2];
  asm("mov.b32 {%0, %1}, %2;" : "=h"(halves[0]), "=h"(halves[1]) : "r"(pair));
  asm("mov.b32 %0, {%1, %1};" : "=r"(pair) : "h"(halves[half]));
  return pair;
}

// Like __byte_perm, without its masking of the selector.
inline uint32_t pick_bytes(uint32_t low, uint32_t high, uint32_t selector) {
  uint32_t bytes;
  asm("prmt.b32 %0, %1, %2, %3;" : "=r"(bytes) : "r"(low), "r"(high), "r"(selector));
  return bytes;
}

// (bits & mask) ^ flip in one instruction; the compiler takes two for two constants.
inline uint32_t mask_and_flip(uint32_t bits, uint32_t mask, uint32_t flip) {
  asm("lop3.b32 %0, %0, %1, %2, 0x6a;" : "+r"(bits) : "r"(mask), "r"(flip));
  return bits;
}

// To within one unit in the last place, for a normal number.
inline float quick_reciprocal(float x) {
  asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

// An E2M1 magnitude placed across the border of exponent and mantissa reads as its value times
// 2^(1 - bias), the subnormal 0.5 included.
template <Format kElement>
inline constexpr int kE2M1Bit = Pair<kElement>::kMantissaBits - 1;

// Two adjacent codes, as they lie in a row-major matrix, times 2^(1 - bias).
template <Format kElement>
uint32_t tiny_adjacent_pair(uint32_t codes) {
  constexpr int kBit = kE2M1Bit<kElement>;
  const uint32_t spread = codes * (0x1001U << kBit);
  return mask_and_flip(spread << (12 - kBit), 0x80008000U, spread & (0x70007U << kBit));
}

// The two codes in one byte of a word. Work on the whole word is done once for its four pairs.
struct CodeWord {
  uint32_t word;
  int byte;
};

template <Format kElement>
uint32_t tiny_adjacent_pair(CodeWord codes) {
  constexpr int kBit = kE2M1Bit<kElement>;
  // A selector of 8 repeats a byte's top bit, which is 0.
  const uint32_t nibbles = pick_bytes(codes.word & 0x0F0F0F0FU, codes.word >> 4 & 0x0F0F0F0FU,
                                      0x8480 + 0x101 * codes.byte);
  if constexpr (Pair<kElement>::kBf16)
    return nibbles * (1 << kBit | 1 << 12) & (0x80008000U | 0x70007U << kBit);
  return mask_and_flip(nibbles << 12, 0x80008000U, nibbles << kBit & 0x70007U << kBit);
}

// The exact values of two adjacent codes or scales.
template <Format kElement>
uint32_t widen_pair(E2M1 /*type*/, auto codes) {
  using P = Pair<kElement>;
  return P::multiply(tiny_adjacent_pair<kElement>(codes), P::power_of_two(P::kBias - 1));
}

// A nibble in the lowest mantissa bits of this power of two adds its own value to it.
template <Format kElement>
inline constexpr uint32_t kIntegerAnchor =
    Pair<kElement>::power_of_two(Pair<kElement>::kMantissaBits);

// Each code in the lowest nibble of a half, among other bits.
inline uint32_t spread_nibbles(uint32_t codes) { return codes * 0x1001U; }
inline uint32_t spread_nibbles(CodeWord codes) {
  return pick_bytes(codes.word, codes.word >> 4, 0x400 + 0x101 * codes.byte);
}

template <Format kElement>
uint32_t widen_pair(Signed4 /*type*/, auto codes) {
  constexpr uint32_t kZero = kIntegerAnchor<kElement> | 0x80008U;
  return Pair<kElement>::add(mask_and_flip(spread_nibbles(codes), 0xF000FU, kZero),
                             kZero | 0x80008000U);
}

// BF16 has only seven bits under its anchor, so the sign bit goes into what is subtracted.
template <Format kElement>
uint32_t widen_pair(Signed8 /*type*/, uint32_t codes) {
  using P = Pair<kElement>;
  constexpr uint32_t kAnchor = kIntegerAnchor<kElement>;
  if constexpr (P::kBf16) {
    const uint32_t spread = pick_bytes(codes, 0, 0x4140);
    return P::add(mask_and_flip(spread, 0x7F007FU, kAnchor),
                  mask_and_flip(spread, 0x800080U, kAnchor | 0x80008000U));
  } else {
    return P::add(pick_bytes(codes ^ 0x8080U, kAnchor, 0x5150), kAnchor | 0x80808080U);
  }
}

template <Format kElement>
uint32_t widen_pair(E4M3 /*type*/, uint32_t codes) {
  using P = Pair<kElement>;
#if __CUDA_ARCH__ >= 890
  uint32_t halves;
  asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(halves) : "h"(static_cast<uint16_t>(codes)));
  return P::kBf16 ? P::of(Float16::decode(halves), Float16::decode(halves >> 16)) : halves;
#else
  const uint32_t spread = pick_bytes(codes, 0, 0x4140);
  const uint32_t magnitudes = spread & 0x7F007FU;
  const uint32_t nans = (((magnitudes + 0x10001U) >> 7) & 0x10001U) * 0x7FFFU;
  const uint32_t tiny = magnitudes << (P::kMantissaBits - 3) | ((spread << 8) & 0x80008000U);
  return P::multiply(tiny | nans, P::power_of_two(P::kBias - 7));
#endif
}

template <Format kElement>
uint32_t widen_pair(E8M0 /*type*/, uint32_t codes) {
  using P = Pair<kElement>;
  static_assert(P::kBf16);
  const uint32_t pair = __vmaxu2(pick_bytes(codes, 0, 0x4140) << 7, 0x400040U);  // 0 is 2^-127
  return P::multiply_add(pair, 0, pair);  // 255 is NaN, not Inf
}

// How the kernel decodes unpacked rows: weights = codes * scales * kRowFactor. A format may
// specialise it.
template <class F, Format kElement>
struct UnpackedDecoder {
  static constexpr float kRowFactor = 1;
  static uint32_t codes(auto two) { return widen_pair<kElement>(typename F::Element{}, two); }
  static uint32_t scales(uint32_t two) { return widen_pair<kElement>(typename F::Scale{}, two); }
};

}  // namespace narrowmm::formats
#endif
