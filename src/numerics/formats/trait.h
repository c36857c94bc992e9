// What every format provides. To quantise with format F:
//
//   global = F::measure_global_scale(max of finite_extent(x) over the matrix)   if kHasGlobalScale
//   block  = F::choose_scale(max of F::extent(x) over the block, global)        store block.code
//   code   = F::encode(x, block)
//
// Extents are unsigned integers, so the maxima are exact in any order, and 0 is their identity.
// A NaN or Inf makes its block's scale NaN. Scales that several rows share ignore both, so that one
// bad row spoils no other; there the value's own code becomes NaN.
#pragma once

#include "narrowmm/matrix.h"
#include "numerics/elements.h"
#include "numerics/packed_layout.h"

namespace narrowmm::formats {

// A group size that puts every column of a row under one scale.
inline constexpr int kWholeRow = 1 << 30;

// Stands for bare E4M3 codes where the type that the tensor cores multiply is given as a Format.
inline constexpr Format kE4m3Element = Format::kFp8;
// Layout::kPacked8 serves all tokens that run in FP8. These stand for them.
inline constexpr Format kPacked8Tokens = Format::kFp8Row;
// The tokens whose scales change along a row and are applied to sums.
inline constexpr Format kGroupScaledTokens = Format::kFp8Group;

// FP8 tensor cores and cuBLASLt multiply E4M3 codes, and apply FP32 scales to the sums. This says
// what shares a scale, or that a format is not of this kind.
enum class Fp8Scaling : int32_t { kNone, kTensor, kRow, kGroup, kBlock };

class FormatSet {
 public:
  template <class... Formats>
  constexpr FormatSet with(Formats... formats) const {
    FormatSet result = *this;
    ((result.bits_ |= uint64_t{1} << static_cast<int>(formats)), ...);
    return result;
  }
  constexpr bool has(Format format) const { return (bits_ >> static_cast<int>(format) & 1) != 0; }

 private:
  uint64_t bits_ = 0;
};
inline constexpr FormatSet kSixteenBitTokens = FormatSet().with(Format::kBf16, Format::kFp16);

// Value = code * block scale * decode. Each is the other's reciprocal, up to rounding.
struct GlobalScale {
  float decode = 1;
  float encode = 1;

  static GlobalScale from_decode(float scale) { return {scale, divide(1.0F, scale)}; }
  static GlobalScale from_encode(float scale) { return {divide(1.0F, scale), scale}; }
};

struct BlockScale {
  uint32_t code = 0;  // as stored
  float factor = 1;   // what the format's encode() divides or multiplies by
};

inline uint32_t finite_extent(float x) {
  return magnitude_bits(x) < kInfinityBits ? magnitude_bits(x) : 0;
}

// The scales that a search tries for a block: its own code plus first, first + step, ..., last.
struct ScaleSearch {
  int first = 0;
  int last = 0;
  int step = 0;  // 0 if the format has no search
};

// The base of every format, with defaults that a format hides as it needs.
template <class ElementType, class ScaleType = NoScale>
struct Trait {
  using Element = ElementType;
  using Scale = ScaleType;
  static constexpr int kBits = Element::kBits;
  static constexpr bool kHasScales = Scale::kBits != 0;
  static constexpr bool kHasGlobalScale = false;
  static constexpr bool kHasZeroPoints = false;
  static constexpr int kGroupSize = kWholeRow;     // columns per scale
  static constexpr bool kGroupSizeVaries = false;  // Matrix::group_size replaces kGroupSize
  static constexpr int kGroupRows = 1;             // rows per scale
  // Formats that differ only in their scales' type, blocks or zero points share a name for users.
  static constexpr const char* kFamily = nullptr;
  static constexpr bool kHasQuantizer = true;  // if not, values come only from checkpoints
  static constexpr ScaleSearch kSearch = {};

  // What a row's scales take in a packed block that is not long; 0 if it is never packed.
  static constexpr int kPackedScaleBytes = 0;
  static constexpr bool kHasPacked8 = false;
  static constexpr bool kDecodeRounds = false;  // code * scale can need more than 16 bits

  // As weights: the tokens that they can meet, and those that they do unless a user chooses.
  static constexpr FormatSet kTokens = kSixteenBitTokens;
  static constexpr Format kNaturalTokens = Format::kBf16;
  static constexpr Fp8Scaling kFp8Scaling = Fp8Scaling::kNone;

  static float decode(uint32_t code) { return Element::decode(code); }
  static uint32_t extent(float x) { return magnitude_bits(x); }
  static GlobalScale measure_global_scale(uint32_t /*extent*/) { return {}; }
  static BlockScale choose_scale(uint32_t /*extent*/, GlobalScale /*global*/) { return {}; }
  static uint32_t encode(float x, BlockScale block) {
    return Element::encode(multiply(x, block.factor));
  }
};

// The MX rule: the least power of two under which nothing clips.
template <class Element>
struct MxTrait : Trait<Element, E8M0> {
  static constexpr int kGroupSize = 32;

  static BlockScale choose_scale(uint32_t extent, GlobalScale /*global*/) {
    const uint32_t code = E8M0::encode_ratio_up(extent, Element::kLargest);
    return {code, E8M0::decode(code == E8M0::kNan ? code : 254 - code)};
  }
};

// E4M3 under an FP32 scale, which divides.
template <class Scale>
struct Fp8Trait : Trait<E4M3, Scale> {
  static uint32_t encode(float x, BlockScale block) {
    return E4M3::encode(divide(infinity_to_nan(x), block.factor));
  }

  // max(amax, least_amax) / 448, or 1 if that is zero.
  static BlockScale scale_for(uint32_t extent, float least_amax) {
    if (extent >= kInfinityBits) return {kNanBits, from_bits(kNanBits)};
    const float ratio = divide(at_least(from_bits(extent), least_amax), E4M3::kLargest);
    const float scale = ratio == 0 ? 1.0F : ratio;
    return {to_bits(scale), scale};
  }
};

// What a block's scale multiplies.
template <class F>
float unscaled(uint32_t code, uint32_t zero_point) {
  if constexpr (F::kHasZeroPoints) {
    return F::decode(code) - F::decode_zero_point(zero_point);
  } else {
    return F::decode(code);
  }
}

// The definition of a stored value, in this order of products.
template <class F>
float dequantized(uint32_t code, uint32_t scale_code, float global_scale, uint32_t zero_point = 0) {
  return multiply(multiply(unscaled<F>(code, zero_point), F::Scale::decode(scale_code)),
                  global_scale);
}

// Matrix::group_size, where it counts.
constexpr int chosen_group_size(const Matrix& matrix) {
  return matrix.group_size == 0 ? kWholeRow : matrix.group_size;
}
constexpr bool is_group_size(int columns) {
  return columns == 32 || columns == 64 || columns == 128 || columns == kWholeRow;
}

template <class F>
constexpr int group_size(const Matrix& matrix) {
  return F::kGroupSizeVaries ? chosen_group_size(matrix) : F::kGroupSize;
}

constexpr bool is_packed(Layout layout) {
  return layout == Layout::kPacked16 || layout == Layout::kPacked8;
}

// Whether each long block of the packed layout would lie under one scale.
template <class F>
constexpr bool has_long_blocks(const Matrix& matrix) {
  const int skipped = matrix.column_phase - packed::leading_columns(matrix.column_phase);
  return F::kGroupSizeVaries && group_size<F>(matrix) % packed::kLongBlockColumns == 0 &&
         skipped % packed::kLongBlockColumns == 0;
}

template <class F>
constexpr packed::Blocks packed_blocks(bool is_long) {
  return {is_long, is_long ? F::Scale::kBits / 8 : F::kPackedScaleBytes, F::kHasZeroPoints ? 1 : 0};
}

}  // namespace narrowmm::formats
