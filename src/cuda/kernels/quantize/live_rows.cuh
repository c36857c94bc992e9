// Walks the rows of a matrix that hold data.
#pragma once

#include "cuda/kernels/common/collectives.cuh"
#include "cuda/kernels/ptx/dependent_launch.cuh"
#include "cuda/kernels/quantize/rows_params.h"

namespace narrowmm::stages {

struct Row {
  int64_t batch = 0;
  int64_t index = 0;
  int64_t scale_batch = 0;  // indexes per-batch scales
  bool live = false;
};

// For a kernel that reads much before it waits. Only the wait is promised to drop what the SM's own
// cache holds of memory that earlier kernels have since written; a fence does so too.
inline void prepare_early_reads() {
#if NARROWMM_HOPPER
  __threadfence();
#endif
}

// How many candidates locate_row() takes. Some of them may be dead. The total comes from L2,
// because it may be read before the kernel's wait.
inline int64_t count_rows(const RowSelection& live, const Matrix& matrix) {
  if (live.tiles.entries) return int64_t{live.tiles.header->count} * live.token_tile;
  if (live.total) return clamped<int64_t>(__ldcg(live.total), 0, matrix.rows);
  return matrix.batches * matrix.rows;
}

template <bool kMayHaveTiles = true>
Row locate_row(const RowSelection& live, const Matrix& matrix, int64_t candidate) {
  if (kMayHaveTiles && live.tiles.entries) {
    const TileEntry entry = live.tiles.entries[candidate / live.token_tile];
    const int64_t offset = entry.index * live.token_tile + candidate % live.token_tile;
    return {matrix.batches > 1 ? entry.batch : 0, entry.first_row + offset, entry.batch,
            offset < entry.rows};
  }
  const int64_t batch = matrix.batches > 1 ? candidate / matrix.rows : 0;
  const int64_t index = candidate - batch * matrix.rows;
  return {batch, index, live.row_batch ? live.row_batch[index] : batch,
          !live.per_batch || index < live.per_batch[batch]};
}

// Starts a kernel in its order and returns count_rows(). A layer's total is complete before the
// GEMM in between lets this kernel start, so its load need not wait.
inline int64_t begin_rows(LaunchOrder order, const RowSelection& live, const Matrix& matrix) {
  if (order == LaunchOrder::kWaitFirst) wait_for_predecessor();
  release_successor();
  if (order == LaunchOrder::kWaitLast) prepare_early_reads();
  const bool wait = order == LaunchOrder::kReleaseFirst;
  if (wait && !live.total) wait_for_predecessor();
  const int64_t rows = count_rows(live, matrix);
  if (wait && live.total) wait_for_predecessor();
  return rows;
}

// One waiting block keeps the kernel from finishing before its predecessor.
inline void end_rows(LaunchOrder order) {
  if (order == LaunchOrder::kWaitLast && blockIdx.x == 0) wait_for_predecessor();
}

}  // namespace narrowmm::stages
