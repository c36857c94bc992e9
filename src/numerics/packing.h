// The parts of a packed row, computed from a matrix `in` of the same format in any layout.
//
// A position is a column plus packed::leading_columns(). A run is 32 positions, and a group is the
// F::kGroupSize positions under one packed scale. Positions outside the matrix are padding.
#pragma once

#include "numerics/addressing.h"

namespace narrowmm::formats {

template <class F>
constexpr int64_t packed_groups(const Matrix& in) {
  return packed::chunks(in.columns, in.column_phase) * PackedRow<F>::kScalesPerChunk;
}

template <class F>
constexpr uint32_t padding_row_exponent() {
  return F::exponent_key(0, false) & 255;
}

struct SourceGroup {
  bool is_padding = true;
  bool has_values = false;  // only looked for if the format's exponent depends on it
  uint32_t scale = 0;
  uint32_t zero_point = 0;
};

template <class F>
SourceGroup read_group(const Matrix& in, int64_t batch, int64_t row, int64_t group) {
  const int64_t start = group * F::kGroupSize - packed::leading_columns(in.column_phase);
  const int64_t first = at_least<int64_t>(start, 0);
  const int64_t end = at_most(start + F::kGroupSize, in.columns);
  if (first >= end) return {};
  SourceGroup result{false, false, read_scale<F>(in, batch, row, first),
                     read_zero_point<F>(in, batch, row, first)};
  if constexpr (F::kHasZeroPoints) {
    // Packed zero points have no code for NaN.
    const float zero_point = F::decode_zero_point(result.zero_point);
    if (is_nan(zero_point)) result.scale = F::Scale::encode(zero_point);
  }
  if constexpr (F::exponent_key(0, false) != F::exponent_key(0, true)) {
    for (int64_t column = first; column < end && !result.has_values; ++column) {
      result.has_values = F::decode(read_code<F>(in, batch, row, column)) != 0;
    }
  }
  return result;
}

// The row exponent if `layout` can hold the row's scales, else -1.
template <class F>
int find_row_exponent(const Matrix& in, int64_t batch, int64_t row, Layout layout) {
  uint32_t key = F::exponent_key(0, false);
  uint32_t least_scale = ~0U;  // of a group with values
  for (int64_t group = 0; group < packed_groups<F>(in); ++group) {
    const SourceGroup source = read_group<F>(in, batch, row, group);
    key = at_least(key, F::exponent_key(source.scale, source.has_values));
    if (source.has_values) least_scale = at_most(least_scale, source.scale);
  }
  const uint32_t exponent = key & 255;
  const bool holds = F::holds_scale(least_scale, least_scale != ~0U, exponent, layout);
  return holds ? static_cast<int>(exponent) : -1;
}

// A row that the layout cannot hold becomes NaN rather than wrong.
template <class F>
uint32_t row_exponent(const Matrix& in, int64_t batch, int64_t row, Layout layout) {
  const int exponent = find_row_exponent<F>(in, batch, row, layout);
  return exponent < 0 ? E8M0::kNan : static_cast<uint32_t>(exponent);
}

// Writes one chunk's scales and zero points, and returns whether they make the row spread. A row
// past the last of `in` is padding. A long block takes those of its first group, which never is.
template <class F>
bool pack_chunk_scales(const Matrix& in, int64_t batch, int64_t row, int64_t chunk,
                       uint32_t exponent, Layout layout, const PackedRow<F>& target) {
  const bool is_long = target.blocks().is_long;
  if (is_long && chunk % 2 != 0) return false;
  bool spread = false;
  [[maybe_unused]] uint32_t zero_points = 0;
  for (int i = 0; i < PackedRow<F>::kScalesPerChunk; ++i) {
    const int64_t group = chunk * PackedRow<F>::kScalesPerChunk + (is_long ? 0 : i);
    const SourceGroup source = row < in.rows ? read_group<F>(in, batch, row, group) : SourceGroup{};
    store_code<typename F::Scale>(
        target.scale(group), 0,
        source.is_padding ? 0 : F::pack_scale(source.scale, exponent, layout));
    if constexpr (F::kMaySpread) spread |= !F::fits_fp16(source.scale, source.has_values, exponent);
    if constexpr (F::kHasZeroPoints) zero_points |= F::pack_zero_point(source.zero_point, i);
  }
  if constexpr (F::kHasZeroPoints) *target.zero_points(chunk) = static_cast<uint8_t>(zero_points);
  return spread;
}

template <class F>
uint32_t packed_word(const Matrix& in, int64_t batch, int64_t row, int64_t run, int lane,
                     Layout layout) {
  const int64_t start = run * 32 - packed::leading_columns(in.column_phase);
  uint32_t codes = 0;
  for (int i = 0; i < 8; ++i) {
    const int64_t column = start + column_of_weight(layout, lane, i);
    if (column >= 0 && column < in.columns) codes |= read_code<F>(in, batch, row, column) << 4 * i;
  }
  return F::pack_word(codes, layout);
}

}  // namespace narrowmm::formats
