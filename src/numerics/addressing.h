// Where the parts of a Matrix are, and how to read one element in any layout. Rows are the view's
// unless a name says `stored`. These are the definitions; fast paths must agree with them.
#pragma once

#include "numerics/formats/bf16.h"
#include "numerics/formats/fp16.h"
#include "numerics/packed_layout.h"

namespace narrowmm::formats {

inline constexpr int kBlockMajorBytes = 128;

constexpr int64_t stored_row(const RowMap& map, int64_t row) {
  const int64_t index = map.first + row * map.step;
  if (map.shuffle == 0) return index;
  const int within = static_cast<int>(index) & (map.shuffle - 1);
  const int lane_bits = map.shuffle / 16;  // a lane takes 2 or 4 rows
  return index - within + (within & ((1 << lane_bits) - 1)) * 8 + (within >> lane_bits);
}

constexpr int64_t stored_rows(const Matrix& matrix) { return matrix.rows * matrix.row_map.step; }

// Bits from `data` to a code, in the row-, column- and block-major layouts. In kSparse, `column`
// counts kept values.
constexpr int64_t code_offset_bits(const Matrix& matrix, int bits, int64_t batch, int64_t row,
                                   int64_t column) {
  const int64_t stored = stored_row(matrix.row_map, row);
  const int64_t first = batch * matrix.batch_stride_bytes * 8;
  if (matrix.layout == Layout::kColumnMajor) {
    return first + column * matrix.row_stride_bytes * 8 + stored * bits;
  }
  if (matrix.layout == Layout::kBlockMajor) {
    constexpr int kBlockBits = kBlockMajorBytes * 8;
    return first + column * bits / kBlockBits * matrix.row_stride_bytes * 8 + stored * kBlockBits +
           column * bits % kBlockBits;
  }
  return first + stored * matrix.row_stride_bytes * 8 + column * bits;
}

// Scales from the start of a 128x4 tile to the four of one of its rows.
constexpr int offset_in_128x4(int row) { return row % 32 * 16 + row / 32 * 4; }

// Scales from `scales` to one entry of the stored grid of scales.
constexpr int64_t scale_offset(const Matrix& matrix, int64_t batch, int64_t scale_row,
                               int64_t scale_column) {
  const int64_t first = batch * matrix.scale_batch_stride;
  const int64_t stride = matrix.scale_row_stride;
  if (matrix.scale_layout == ScaleLayout::k128x4) {
    return first + scale_row / 128 * 128 * stride + scale_column / 4 * 512 +
           offset_in_128x4(static_cast<int>(scale_row % 128)) + scale_column % 4;
  }
  if (matrix.scale_layout == ScaleLayout::k8x4) {
    return first + scale_row / 8 * 8 * stride + scale_column / 4 * 32 + scale_row % 8 * 4 +
           scale_column % 4;
  }
  return first + scale_row * stride + scale_column * matrix.scale_column_stride;
}

// A scale layout pads each batch to a multiple of this many rows. Padding holds zero.
constexpr int scale_tile_rows(ScaleLayout layout) {
  if (layout == ScaleLayout::kLinear) return 1;
  return layout == ScaleLayout::k128x4 ? 128 : 8;
}

template <class F>
constexpr int64_t scale_row_of(const Matrix& matrix, int64_t row) {
  return F::kGroupRows == 1 ? stored_row(matrix.row_map, row)
                            : (row + matrix.row_phase) / F::kGroupRows;
}

template <class F>
constexpr int64_t scale_column_of(const Matrix& matrix, int64_t column) {
  return F::kGroupSize == kWholeRow ? 0 : (column + matrix.column_phase) / group_size<F>(matrix);
}

// The index-th number of a type, and its inverse for types of whole bytes.
template <class Type>
uint32_t load_code(const void* base, int64_t index) {
  const auto* codes = static_cast<const typename Type::Storage*>(base);
  if constexpr (Type::kBits == 4) {
    return (codes[index >> 1] >> ((index & 1) * 4)) & 15;
  } else {
    return codes[index];
  }
}

template <class Type>
void store_code(void* base, int64_t index, uint32_t code) {
  static_assert(Type::kBits >= 8);
  using Storage = typename Type::Storage;
  static_cast<Storage*>(base)[index] = static_cast<Storage>(code);
}

// One row of a packed matrix. A position is a column plus packed::leading_columns().
template <class F>
struct PackedRow {
  static constexpr int kScalesPerChunk = packed::kChunkColumns / F::kGroupSize;

  PackedRow(const Matrix& matrix, int64_t batch, int64_t stored)
      : chunks(packed::chunks(matrix.columns, matrix.column_phase)),
        row_in_panel(static_cast<int>(stored % packed::kPanelRows)),
        has_long_blocks(formats::has_long_blocks<F>(matrix)) {
    uint8_t* first = static_cast<uint8_t*>(matrix.data) + batch * matrix.batch_stride_bytes;
    const int64_t panels = packed::panels(stored_rows(matrix));
    panel = first + stored / packed::kPanelRows * blocks().chunk_offset(chunks);
    exponent = first + blocks().exponents_offset(panels, chunks) + stored;
    mark = exponent + panels * packed::kPanelRows;
  }

  packed::Blocks blocks() const { return packed_blocks<F>(F::kGroupSizeVaries && has_long_blocks); }

  // The word of `lane` for positions 32 * run to 32 * run + 31.
  uint32_t* word(int64_t run, int lane) const {
    const int offset = packed::word_offset(row_in_panel, lane, static_cast<int>(run % 2));
    return reinterpret_cast<uint32_t*>(panel + blocks().chunk_offset(run / 2) + offset);
  }
  // The stored scale of the F::kGroupSize positions from group * F::kGroupSize.
  typename F::Scale::Storage* scale(int64_t group) const {
    uint8_t* scales = panel + blocks().side_offset(group / kScalesPerChunk) +
                      blocks().scales_offset(row_in_panel);
    return reinterpret_cast<typename F::Scale::Storage*>(scales) +
           (blocks().is_long ? 0 : group % kScalesPerChunk);
  }
  // The zero points of all of a chunk's groups. A long block repeats its one for each.
  uint8_t* zero_points(int64_t chunk) const {
    return panel + blocks().side_offset(chunk) + blocks().zero_points_offset(row_in_panel);
  }

  uint32_t scale_code(int64_t group, Layout layout) const {
    return F::unpack_scale(*scale(group), *exponent, layout);
  }
  uint32_t zero_point_code(int64_t group) const {
    if constexpr (F::kHasZeroPoints) {
      return F::unpack_zero_point(*zero_points(group / kScalesPerChunk),
                                  static_cast<int>(group % kScalesPerChunk));
    } else {
      return 0;
    }
  }

  int64_t chunks;
  int row_in_panel;
  bool has_long_blocks;
  uint8_t* panel = nullptr;
  uint8_t* exponent = nullptr;
  uint8_t* mark = nullptr;
};

constexpr int column_of_weight(Layout layout, int lane, int weight) {
  return layout == Layout::kPacked8 ? packed::column_of_weight8(lane, weight)
                                    : packed::column_of_weight16(lane, weight);
}

struct WeightPlace {
  int lane;
  int weight;
};

// The inverse of column_of_weight().
constexpr WeightPlace place_of_column(Layout layout, int column) {
  const int adjacent = layout == Layout::kPacked8 ? 4 : 2;  // columns that a lane holds
  return {column / adjacent % 4, column / (4 * adjacent) * adjacent + column % adjacent};
}

template <class F>
uint32_t read_packed_code(const Matrix& matrix, int64_t batch, int64_t row, int64_t column) {
  const PackedRow<F> source(matrix, batch, stored_row(matrix.row_map, row));
  const int64_t position = column + packed::leading_columns(matrix.column_phase);
  const WeightPlace place = place_of_column(matrix.layout, static_cast<int>(position % 32));
  const uint32_t word = *source.word(position / 32, place.lane);
  return (F::unpack_word(word, matrix.layout) >> (4 * place.weight)) & 15;
}

// Which kept value of its row a column is, or -1 if it was pruned. Two of every four units are
// kept; a unit is one element, or a pair of 4-bit ones, whose metadata has columns / 16 bytes a
// row.
inline int64_t kept_column(const Matrix& matrix, int bits, int64_t batch, int64_t row,
                           int64_t column) {
  const int unit = bits == 4 ? 2 : 1;
  const int64_t chunk = column / (4 * unit);
  const int64_t metadata_row = batch * stored_rows(matrix) + stored_row(matrix.row_map, row);
  const uint32_t kept =
      load_code<Signed4>(matrix.metadata + metadata_row * (matrix.columns / (8 * unit)), chunk);
  const auto place = static_cast<uint32_t>(column / unit % 4);
  if (place != kept % 4 && place != kept / 4) return -1;
  return (2 * chunk + (place == kept % 4 ? 0 : 1)) * unit + column % unit;
}

template <class F>
uint32_t read_code(const Matrix& matrix, int64_t batch, int64_t row, int64_t column) {
  if constexpr (F::kPackedScaleBytes != 0) {
    if (is_packed(matrix.layout)) return read_packed_code<F>(matrix, batch, row, column);
  }
  if (matrix.layout == Layout::kSparse) {
    column = kept_column(matrix, F::kBits, batch, row, column);
    if (column < 0) return 0;
  }
  const int64_t offset = code_offset_bits(matrix, F::kBits, batch, row, column);
  return load_code<typename F::Element>(matrix.data, offset / F::kBits);
}

// The code of the block scale that an element takes; 0 without block scales.
template <class F>
uint32_t read_scale(const Matrix& matrix, int64_t batch, int64_t row, int64_t column) {
  if constexpr (F::kPackedScaleBytes != 0) {
    if (is_packed(matrix.layout)) {
      const PackedRow<F> source(matrix, batch, stored_row(matrix.row_map, row));
      const int64_t position = column + packed::leading_columns(matrix.column_phase);
      return source.scale_code(position / F::kGroupSize, matrix.layout);
    }
  }
  if constexpr (F::kHasScales) {
    return load_code<typename F::Scale>(matrix.scales,
                                        scale_offset(matrix, batch, scale_row_of<F>(matrix, row),
                                                     scale_column_of<F>(matrix, column)));
  } else {
    return 0;
  }
}

// The byte of the zero point that an element takes; 0 without zero points.
template <class F>
uint32_t read_zero_point(const Matrix& matrix, int64_t batch, int64_t row, int64_t column) {
  if constexpr (F::kHasZeroPoints) {
    if (is_packed(matrix.layout)) {
      const int64_t position = column + packed::leading_columns(matrix.column_phase);
      return PackedRow<F>(matrix, batch, stored_row(matrix.row_map, row))
          .zero_point_code(position / F::kGroupSize);
    }
    return static_cast<uint8_t>(matrix.zero_points[scale_offset(
        matrix, batch, scale_row_of<F>(matrix, row), scale_column_of<F>(matrix, column))]);
  } else {
    return 0;
  }
}

// Copies the scale and the zero point that an element takes to a matrix that is not packed.
template <class F>
void copy_block_scale(const Matrix& in, const Matrix& out, int64_t batch, int64_t row,
                      int64_t column) {
  const int64_t offset =
      scale_offset(out, batch, scale_row_of<F>(out, row), scale_column_of<F>(out, column));
  store_code<typename F::Scale>(out.scales, offset, read_scale<F>(in, batch, row, column));
  if constexpr (F::kHasZeroPoints) {
    out.zero_points[offset] = static_cast<int8_t>(read_zero_point<F>(in, batch, row, column));
  }
}

inline float read_global_scale(const Matrix& matrix, int64_t batch) {
  return matrix.global_scale == nullptr ? 1.0F
                                        : matrix.global_scale[batch * matrix.global_scale_stride];
}

template <class F>
float read_value(const Matrix& matrix, int64_t batch, int64_t row, int64_t column) {
  return dequantized<F>(read_code<F>(matrix, batch, row, column),
                        read_scale<F>(matrix, batch, row, column), read_global_scale(matrix, batch),
                        read_zero_point<F>(matrix, batch, row, column));
}

// The index-th value of an FP32, BF16 or FP16 array.
inline float load_plain(const void* base, Format format, int64_t index) {
  if (format == Format::kFp32) return static_cast<const float*>(base)[index];
  const uint32_t code = static_cast<const uint16_t*>(base)[index];
  return format == Format::kBf16 ? Bf16::decode(code) : Fp16::decode(code);
}

inline float read_vector(const Vector& vector, int64_t batch, int64_t index, float if_absent) {
  if (vector.data == nullptr) return if_absent;
  return load_plain(vector.data, vector.format, batch * vector.batch_stride + index);
}

inline float read_per_batch(const PerBatch& number, int64_t batch) {
  return number.values == nullptr ? number.value : number.values[batch * number.stride];
}

}  // namespace narrowmm::formats
