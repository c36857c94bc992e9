// The GEMM kernel's run-time arguments. Shared by host and device.
#pragma once

#include "cuda/kernels/common/operands.h"

namespace narrowmm {

struct WeightOperand {
  Matrix matrix;
  Vector bias;
  Vector channel_scale;
  RowMap vector_map;  // the two vectors' order
};

inline constexpr int kMostChannelTiles = 1 << 22;

// The epilogue's per-batch numbers, as indices into GemmParams::numbers.
enum EpilogueNumber : int32_t {
  kAlpha,
  kBeta,
  kLimit,
  kActivationScale,
  kOutputScale,
  kTokenGlobalScale,
  kOutGlobalScale,
  kEpilogueNumbers,
};

struct alignas(64) GemmParams {
  // Strided weights come as two boxes of half a tile's rows: gate and up, or, if `one_matrix`,
  // consecutive stored rows.
  uint64_t tensor_maps[2][16];
  uint64_t side_maps[2][16];  // their scales or metadata, where the copy engine can take them
  WeightOperand weights[2];   // gate and up; or the only projection first
  bool one_matrix;
  int64_t exponents_offset;  // of packed weights
  bool fetches_lines;        // see TensorMapShape
  int32_t boxes_per_batch;   // the third coordinate's step from batch to batch

  TokenOperand tokens;
  const int32_t* route;  // output row -> row of tokens; null if they are the same
  uint32_t token_rows;
  Vector token_vector;
  bool token_vector_follows_route;

  // Without entries, every batch has `uniform_rows` rows and there are tiles.capacity token tiles.
  TileTable tiles;
  int32_t uniform_rows;
  int32_t channels;  // of the output; the weights may have more
  int32_t channel_tiles;
  uint32_t* tickets;    // null if clusters take them in turn
  uint32_t least_hand;  // the fewest tiles that a ticket is worth
  uint32_t most_hand;   // and the most, up to kMostHandTiles

  // Chunks start `leading_columns` before column 0, on the border of a scale block.
  int32_t columns;
  int32_t leading_columns;
  int32_t chunks;

  PerBatch numbers[kEpilogueNumbers];
  bool numbers_on_device;  // any of them
  void* out;
  int64_t out_row_stride_bytes;
  int64_t out_batch_stride_bytes;
  float* out_scales;  // with GemmKind::quantizes_groups; rows have no padding
  int64_t out_scale_batch_stride;

  // The schedule and the weights are ready before the previous kernel ends.
  bool weights_ready;
  // Stages of weights that a block fetches, to shared memory or L2, before it waits for that
  // kernel.
  int32_t early_stages;
  // Let the next kernel start when the last load is issued, not at once.
  bool release_late;
  // See gemm/schedule/handover.cuh. With no arrivals to await, the kernel waits for its whole
  // predecessor.
  bool announces_rows;
  uint32_t awaited_arrivals;

  // With GemmKind::adds_rows. Tiles run in slabs of so many channel tiles.
  const RowTarget* row_targets = nullptr;
  int32_t slab_tiles = 0;
};

}  // namespace narrowmm
