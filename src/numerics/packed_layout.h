// The private layout of 4-bit weights (Layout::kPacked16 and kPacked8). It is never saved.
//
// One matrix is a grid of blocks, each 32 rows by 64 columns, then two bytes per row:
//
//   [row panel][column chunk][ 32 x 32 code bytes | 32 x scales | 32 x zero points ]
//   [row exponents]  [row marks]
//
// Where one scale serves 128 columns or more, blocks are long: the codes of a second chunk follow
// the scales, which so lie next to both. A row with an odd number of chunks ends before them.
//
// A panel is contiguous along K, so a pipeline stage takes one bulk copy per panel, whatever the
// tile. Column c sits at position c + column_phase % 32; padding holds zero values under finite
// scales. A row's 32 code bytes are two words for each of the four lanes that share the row in an
// MMA, and a word holds that lane's eight weights out of 32 columns.
//
// The row exponent is an E8M0 factor that the epilogue applies. It lets a format store its scales
// relative to the row's largest, which keeps decoded weights inside the MMA type's range.
//
// A row's mark says which layout the bytes are in, and whether the row is spread: its scales lie so
// far apart that FP16 cannot hold its decoded weights under any one exponent. It also says whether
// the row is lopsided: see numerics/balance.h.
#pragma once

#include <cstdint>

namespace narrowmm::packed {

inline constexpr int kVersion = 4;  // goes up with every change to what a packed byte means
inline constexpr int kPanelRows = 32;
inline constexpr int kChunkColumns = 64;
inline constexpr int kRowCodeBytes = kChunkColumns / 2;
inline constexpr int kChunkCodeBytes = kPanelRows * kRowCodeBytes;
inline constexpr int kLongBlockColumns = 2 * kChunkColumns;

inline constexpr uint32_t kSpreadRow = 1;
inline constexpr uint32_t kLopsidedRow = 2;
constexpr uint32_t row_mark(bool for_fp8, bool spread = false, bool lopsided = false) {
  return kVersion << 3 | (for_fp8 ? 4 : 0) | (lopsided ? kLopsidedRow : 0) |
         (spread ? kSpreadRow : 0);
}

constexpr int leading_columns(int column_phase) { return column_phase % 32; }
constexpr int64_t panels(int64_t rows) { return (rows + kPanelRows - 1) / kPanelRows; }
constexpr int64_t chunks(int64_t columns, int column_phase) {
  return (columns + leading_columns(column_phase) + kChunkColumns - 1) / kChunkColumns;
}

// From the start of a chunk's codes.
constexpr int word_offset(int row, int lane, int word) {
  return row * kRowCodeBytes + lane * 8 + word * 4;
}

// The blocks of one matrix.
struct Blocks {
  // From the start of a panel to a chunk's codes, which is also the size of the chunks before it.
  template <class Index>
  constexpr Index chunk_offset(Index chunk) const {
    return chunk * kChunkCodeBytes + (is_long ? (chunk + 1) >> 1 : chunk) * side_bytes();
  }
  // And to the scales that serve it.
  template <class Index>
  constexpr Index side_offset(Index chunk) const {
    return chunk_offset(is_long ? chunk >> 1 << 1 : chunk) + kChunkCodeBytes;
  }
  constexpr int side_bytes() const { return kPanelRows * (scale_bytes + zero_point_bytes); }

  // From side_offset().
  constexpr int scales_offset(int row) const { return row * scale_bytes; }
  constexpr int zero_points_offset(int row) const { return kPanelRows * scale_bytes + row; }

  constexpr int64_t exponents_offset(int64_t panels, int64_t chunks) const {
    return panels * chunk_offset(chunks);
  }
  constexpr int64_t matrix_bytes(int64_t panels, int64_t chunks) const {
    return exponents_offset(panels, chunks) + 2 * panels * kPanelRows;
  }

  bool is_long;
  int scale_bytes;       // of one row in one block
  int zero_point_bytes;  // the same: 0 or 1
};

// Which of a word's 32 columns is the lane's i-th weight: the order of the MMA's A fragment.
constexpr int column_of_weight16(int lane, int i) { return i / 2 * 8 + lane * 2 + i % 2; }
constexpr int column_of_weight8(int lane, int i) { return i / 4 * 16 + lane * 4 + i % 4; }

}  // namespace narrowmm::packed
