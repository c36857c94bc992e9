// The arguments of the backward's kernels, beside those in numerics/. Shared by host and device.
#pragma once

#include "cuda/kernels/layer/params.h"
#include "numerics/backward_steps.h"

namespace narrowmm::stages {

// A block transposes so many rows and chunks of 64 columns. With one chunk, finding the rows
// would take most of its instructions.
inline constexpr int kTransposedRows = 128;
inline constexpr int kTransposedChunks = 4;

struct TransposeParams {
  formats::Transposition step;
  int32_t leading_columns;  // chunk i starts at column 64 * i - leading_columns
  uint32_t first_chunk;
  uint32_t end_chunk;
  uint32_t chunk_groups;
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
