// What the kernels that run before a GEMM hand to it. Shared by host and device.
#pragma once

#include "narrowmm/matrix.h"

namespace narrowmm {

// A batch's rows are cut into groups of at most kGroupTiles token tiles, which share weights
// through L2. A group of `rows` rows has ceil(rows / token tile) consecutive entries that differ
// only in `index`; the GEMM spreads the rows evenly over them.
inline constexpr int kGroupTiles = 16;

struct alignas(16) TileEntry {
  static constexpr TileEntry of(int32_t batch, int32_t first_row, int32_t rows, int32_t index) {
    return {batch, first_row, static_cast<int16_t>(rows), static_cast<int16_t>(index), 0};
  }

  int32_t batch;
  int32_t first_row;  // of the group; within the batch for masked batches
  int16_t rows;       // of the group, at least 1
  int16_t index;      // of this entry in the group
  uint32_t arrivals;  // warpgroups of a layer's first GEMM that have stored their part of the tile
};

struct TileTableHeader {
  int32_t count;
  uint32_t tickets[3];  // drawn so far by each GEMM that uses the table
};

// Written by our own kernels, so the GEMM trusts it. Entries past the count may be read, not used.
struct TileTable {
  TileEntry* entries = nullptr;
  TileTableHeader* header = nullptr;
  int32_t capacity = 0;  // for this token tile; at least 1
};

enum class TokenScales : int32_t { kNone, kPerRow, kPerGroup };

// Tokens as the tensor cores take them. The pointer and strides are multiples of 16 bytes.
// Value = element * scale * global_scale.
struct TokenOperand {
  Format element = Format::kBf16;  // kBf16, kFp16, or kFp8 for plain E4M3
  const void* data = nullptr;
  int64_t row_stride_bytes = 0;
  int64_t batch_stride_bytes = 0;  // 0 for a single matrix

  // kPerGroup: column c takes scale (c + the weights' column_phase) / 128.
  TokenScales scale_kind = TokenScales::kNone;
  const float* scales = nullptr;
  int64_t scale_column_stride = 1;
  int64_t scale_row_stride = 0;
  int64_t scale_batch_stride = 0;
  PerBatch global_scale{1};
};

// The token that an expert's row is added to.
struct alignas(8) RowTarget {
  int32_t token;
  float weight;
};

}  // namespace narrowmm
