// The arguments of the backward's kernels, beside those in numerics/. Shared by host and device.
#pragma once

#include "cuda/kernels/quantize/rows_params.h"
#include "numerics/backward_steps.h"

namespace narrowmm::stages {

inline constexpr int kGradientRun = 8;  // neighbouring values that a thread handles at once

// A block transposes so many rows of one chunk of packed::kChunkColumns columns.
inline constexpr int kTransposedRows = 128;

struct TransposeParams {
  formats::Transposition step;
  int32_t leading_columns;  // chunk i starts at column 64 * i - leading_columns
  int32_t first_chunk;
  uint32_t chunks;
  uint32_t row_tiles;
};

// Ragged batches, of which a slab holds [first_batch, end_batch).
struct SlabTilesParams {
  const int32_t* counts;  // from our own sort, so they are trusted
  int32_t first_batch;
  int32_t end_batch;
  int32_t token_tile;
  TileTable tiles;
};

}  // namespace narrowmm::stages
