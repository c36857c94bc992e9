// The private layout of 4-bit weights (Layout::kPacked16 and kPacked8). It is never saved.
//
// One matrix is a grid of blocks, each 32 rows by 64 columns, then two bytes per row:
//
//   [row panel][column chunk][ 32 x 32 code bytes | 32 x scales | 32 x zero points ]
//   [row exponents]  [row marks]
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
// far apart that FP16 cannot hold its decoded weights under any one exponent.
#pragma once

#include <cstdint>

namespace narrowmm::packed {

inline constexpr int kVersion = 1;  // goes up with every change to what a packed byte means
inline constexpr int kPanelRows = 32;
inline constexpr int kChunkColumns = 64;
inline constexpr int kRowCodeBytes = kChunkColumns / 2;
inline constexpr int kBlockCodeBytes = kPanelRows * kRowCodeBytes;

inline constexpr uint32_t kSpreadRow = 1;
constexpr uint32_t row_mark(bool for_fp8, bool spread) {
  return kVersion << 2 | (for_fp8 ? 2 : 0) | (spread ? kSpreadRow : 0);
}

// `scale_bytes` is what one row's scales and zero points take in one chunk.
constexpr int block_bytes(int scale_bytes) { return kBlockCodeBytes + kPanelRows * scale_bytes; }
constexpr int leading_columns(int column_phase) { return column_phase % 32; }
constexpr int64_t panels(int64_t rows) { return (rows + kPanelRows - 1) / kPanelRows; }
constexpr int64_t chunks(int64_t columns, int column_phase) {
  return (columns + leading_columns(column_phase) + kChunkColumns - 1) / kChunkColumns;
}
constexpr int64_t exponents_offset(int64_t panels, int64_t chunks, int scale_bytes) {
  return panels * chunks * block_bytes(scale_bytes);
}
constexpr int64_t matrix_bytes(int64_t panels, int64_t chunks, int scale_bytes) {
  return exponents_offset(panels, chunks, scale_bytes) + 2 * panels * kPanelRows;
}

// Offsets within a block.
constexpr int word_offset(int row, int lane, int word) {
  return row * kRowCodeBytes + lane * 8 + word * 4;
}
constexpr int scales_offset(int row, int scale_bytes) {
  return kBlockCodeBytes + row * scale_bytes;
}
// Of a format with zero points, which take one of its `scale_bytes`.
constexpr int zero_points_offset(int row, int scale_bytes) {
  return block_bytes(scale_bytes) - kPanelRows + row;
}

// Which of a word's 32 columns is the lane's i-th weight: the order of the MMA's A fragment.
constexpr int column_of_weight16(int lane, int i) { return i / 2 * 8 + lane * 2 + i % 2; }
constexpr int column_of_weight8(int lane, int i) { return i / 4 * 16 + lane * 4 + i % 4; }

}  // namespace narrowmm::packed
