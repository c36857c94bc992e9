// How a layer holds values between its stages. FP16 is too narrow for that: a product or an
// expert's output can overflow or vanish in it although the layer's result fits.
#pragma once

#include "narrowmm/matrix.h"
#include "numerics/arithmetic.h"

namespace narrowmm::formats {

// Of the activation's result. `tokens` is the first GEMM's operand. FP32 stands in for FP16, and is
// narrowed with a scale for each row.
constexpr Format intermediate_format(Format tokens) {
  return tokens == Format::kFp16 ? Format::kFp32 : Format::kBf16;
}

// Of the experts' outputs. BF16 costs no accuracy that quantised tokens have left.
constexpr Format expert_row_format(bool quantized_tokens, Format out) {
  if (out != Format::kFp16) return out;
  return quantized_tokens ? Format::kBf16 : Format::kFp32;
}

// A power of two that takes a row into FP16, and its inverse.
struct RowScale {
  float decode = 1;
  float encode = 1;

  // Puts the largest finite magnitude, whose bits are `extent`, in [2^14, 2^15).
  static RowScale filling(uint32_t extent) {
    if (extent == 0) return {};
    const uint32_t exponent = at_least(extent >> 23, 15U) - 14;
    return {from_bits(exponent << 23), from_bits((254 - exponent) << 23)};
  }

  // Leaves a row as it is if FP16 holds it well.
  static RowScale if_needed(uint32_t extent) {
    const float largest = from_bits(extent);
    return largest >= 0x1p-10F && largest <= 65504.0F ? RowScale{} : filling(extent);
  }
};

}  // namespace narrowmm::formats
