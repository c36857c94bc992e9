// Every format, and the ways to get from a run-time Format to its trait.
#pragma once

#include "numerics/formats/bf16.h"
#include "numerics/formats/fp16.h"
#include "numerics/formats/fp32.h"
#include "numerics/formats/fp8.h"
#include "numerics/formats/fp8_block.h"
#include "numerics/formats/fp8_group.h"
#include "numerics/formats/fp8_row.h"
#include "numerics/formats/int4.h"
#include "numerics/formats/int4_zero_points.h"
#include "numerics/formats/int8.h"
#include "numerics/formats/mxfp4.h"
#include "numerics/formats/mxfp8.h"
#include "numerics/formats/nvfp4.h"

namespace narrowmm::formats {

template <class First, class... Rest>
struct FormatList {
  static constexpr int kCount = 1 + sizeof...(Rest);

  template <class Visitor>
  static constexpr auto visit(Format format, Visitor&& visitor) {
    if constexpr (sizeof...(Rest) != 0) {
      if (format != First::kFormat) return FormatList<Rest...>::visit(format, visitor);
    }
    return visitor(First{});
  }
};

using AllFormats =
    FormatList<Fp32, Bf16, Fp16, Fp8, Fp8Row, Fp8Group, Fp8Block, Mxfp8, Mxfp4, Nvfp4, Int4,
               Int4Fp16, Int4Fp32, Int4Zp, Int4ZpFp16, Int4ZpFp32, Fp8Block64, Fp8Block32, Int8>;
using PlainFormats = FormatList<Fp32, Bf16, Fp16>;

// Formats are numbered from 0 without gaps.
inline constexpr int kFormatCount = AllFormats::kCount;

constexpr bool is_known(Format format) {
  return static_cast<int>(format) >= 0 && static_cast<int>(format) < kFormatCount;
}

// Returns visitor(F{}) for the trait F of a known format.
template <class Visitor>
constexpr auto visit_format(Format format, Visitor&& visitor) {
  return AllFormats::visit(format, visitor);
}

// TraitOf<Format::kMxfp4> is Mxfp4.
template <Format kWanted, class First, class... Rest>
constexpr auto find_trait(FormatList<First, Rest...> /*list*/) {
  if constexpr (First::kFormat == kWanted) {
    return First{};
  } else {
    return find_trait<kWanted>(FormatList<Rest...>{});
  }
}
template <Format kWanted>
using TraitOf = decltype(find_trait<kWanted>(AllFormats{}));

// A trait's constants at run time.
struct FormatInfo {
  const char* name;
  const char* family;
  NumberType element;
  NumberType scale;
  int bits;
  int scale_bytes;  // 0 without block scales
  int group_size;   // columns per scale, or kWholeRow
  bool group_size_varies;
  int group_rows;
  bool has_global_scale;
  bool has_zero_points;
  bool has_quantizer;
  bool has_search;
  int packed_scale_bytes;  // of a row in a block that is not long; 0 if it is never packed
  bool has_packed8;
  bool decode_rounds;
  FormatSet tokens;
  Format natural_tokens;
  Fp8Scaling fp8_scaling;

  constexpr bool has_scales() const { return scale != NumberType::kNone; }
  constexpr bool is_quantized() const { return has_scales() || has_global_scale; }
  constexpr bool is_packable() const { return packed_scale_bytes != 0; }
  // Whether FP8 tensor cores can multiply its codes as they are.
  constexpr bool runs_in_fp8() const { return fp8_scaling != Fp8Scaling::kNone; }
  // Sparse tensor cores take codes as they are, under no scale that changes along a row.
  constexpr bool has_sparse_mma() const { return group_size == kWholeRow; }
};

constexpr FormatInfo format_info(Format format) {
  return visit_format(format, [](auto trait) {
    using F = decltype(trait);
    return FormatInfo{.name = F::kName,
                      .family = F::kFamily != nullptr ? F::kFamily : F::kName,
                      .element = F::Element::kType,
                      .scale = F::Scale::kType,
                      .bits = F::kBits,
                      .scale_bytes = F::Scale::kBits / 8,
                      .group_size = F::kGroupSize,
                      .group_size_varies = F::kGroupSizeVaries,
                      .group_rows = F::kGroupRows,
                      .has_global_scale = F::kHasGlobalScale,
                      .has_zero_points = F::kHasZeroPoints,
                      .has_quantizer = F::kHasQuantizer,
                      .has_search = F::kSearch.step != 0,
                      .packed_scale_bytes = F::kPackedScaleBytes,
                      .has_packed8 = F::kHasPacked8,
                      .decode_rounds = F::kDecodeRounds,
                      .tokens = F::kTokens,
                      .natural_tokens = F::kNaturalTokens,
                      .fp8_scaling = F::kFp8Scaling};
  });
}

constexpr int group_size(const Matrix& matrix) {
  const FormatInfo info = format_info(matrix.format);
  return info.group_size_varies ? chosen_group_size(matrix) : info.group_size;
}

constexpr packed::Blocks packed_blocks(Format format, bool is_long) {
  return visit_format(format, [&](auto trait) { return packed_blocks<decltype(trait)>(is_long); });
}

// Those that the matrix has, or would have if it were packed.
constexpr packed::Blocks packed_blocks(const Matrix& matrix) {
  return visit_format(matrix.format, [&](auto trait) {
    using F = decltype(trait);
    return packed_blocks<F>(has_long_blocks<F>(matrix));
  });
}

constexpr int columns_per_stored_scale(const Matrix& matrix) {
  if (!is_packed(matrix.layout)) return group_size(matrix);
  return packed_blocks(matrix).is_long ? packed::kLongBlockColumns
                                       : format_info(matrix.format).group_size;
}

constexpr int64_t packed_exponents_offset(const Matrix& matrix) {
  return packed_blocks(matrix).exponents_offset(
      packed::panels(matrix.rows * matrix.row_map.step),
      packed::chunks(matrix.columns, matrix.column_phase));
}

constexpr int64_t packed_matrix_bytes(const Matrix& matrix) {
  return packed_blocks(matrix).matrix_bytes(packed::panels(matrix.rows * matrix.row_map.step),
                                            packed::chunks(matrix.columns, matrix.column_phase));
}

// A row of results averages out the errors of a GPU's quick arithmetic: weights that are rounded to
// 16 bits, and the short sums of FP8 tensor cores. Through weights this narrow too few values reach
// it for that, so they take neither.
constexpr bool is_narrow(const Matrix& weights) {
  return weights.rows <= 64 || weights.columns <= 64;
}

// How many scales a row touches, phase included; 0 without block scales.
constexpr int64_t scale_columns(const Matrix& matrix) {
  if (!format_info(matrix.format).has_scales()) return 0;
  const int64_t group = group_size(matrix);
  return group == kWholeRow ? 1 : (matrix.columns + matrix.column_phase + group - 1) / group;
}

// How many rows of scales one batch stores, before a tiled layout's padding.
constexpr int64_t scale_rows(const Matrix& matrix) {
  const int64_t group = format_info(matrix.format).group_rows;
  return group == 1 ? matrix.rows * matrix.row_map.step
                    : (matrix.rows + matrix.row_phase + group - 1) / group;
}

}  // namespace narrowmm::formats
