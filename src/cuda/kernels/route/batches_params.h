// The arguments of the kernels that turn a caller's batches into a tile table.
#pragma once

#include "cuda/kernels/common/operands.h"

namespace narrowmm::stages {

inline constexpr int kBatchThreads = 256;

// Masked or ragged batches.
struct CountedBatchParams {
  const int32_t* counts;
  int32_t batches;
  int32_t rows;  // of out: per batch if masked
  bool masked;
  int32_t row_alignment;
  int32_t token_tile;
  TileTable tiles;
  int32_t* route;    // if not null, takes each row's index within its batch
  char* zeroed_out;  // if not null, rows that no batch owns are zeroed
  int64_t row_bytes;
  int64_t row_stride_bytes;
};

struct TiledBatchParams {
  const int32_t* tile_batch;
  const int32_t* tile_limit;
  const int32_t* live_tiles;
  int32_t tile_rows;
  int32_t max_tiles;
  int32_t batches;
  int32_t rows;  // of out
  int32_t token_tile;
  TileTable tiles;
};

// Host counts travel as a kernel's argument, so a graph keeps its own copy.
struct UploadParams {
  static constexpr int kCapacity = 960;
  int32_t* destination;
  int32_t count;
  int32_t values[kCapacity];
};

}  // namespace narrowmm::stages
