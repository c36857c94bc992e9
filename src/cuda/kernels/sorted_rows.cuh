// The steps that sorting few tokens and sorting many have in common.
#pragma once

#include "cuda/kernels/dispatch_params.h"
#include "cuda/kernels/tile_table.cuh"

namespace narrowmm::stages {

struct Offsets {
  int rows;
  int tiles;
};

// Calls visit(expert, its rows, Offsets of the earlier experts) in one thread for each expert, and
// returns the totals. The whole block calls this, and `counts` is complete.
template <class Visit>
Offsets scan_experts(const int32_t* counts, int experts, int token_tile, Visit visit) {
  int run = 1;
  while (run * static_cast<int>(blockDim.x) < experts) ++run;
  const int begin = threadIdx.x * run;
  const int end = at_most(begin + run, experts);
  const auto size = [&](int rows) { return int64_t{tiles_for(rows, token_tile)} << 32 | rows; };
  const auto split = [](int64_t both) {
    return Offsets{static_cast<int>(both & 0xffffffff), static_cast<int>(both >> 32)};
  };
  int64_t own = 0;
#pragma unroll 1
  for (int expert = begin; expert < end; ++expert) own += size(counts[expert]);
  Scan scan = block_scan(own);
#pragma unroll 1
  for (int expert = begin; expert < end; ++expert) {
    const int rows = counts[expert];
    visit(expert, rows, split(scan.before));
    scan.before += size(rows);
  }
  return split(scan.total);
}

// `row` is -1 for a slot that is not local.
inline void place_slot(const SortedRows& out, int slot, int token, Slot chosen, int row) {
  out.slot_to_row[slot] = row;
  out.slot_weights[slot] = out.row_weights ? 1.0f : chosen.weight;
  if (row < 0) return;
  out.row_to_token[row] = token;
  out.row_batch[row] = chosen.expert;
  if (out.row_weights) out.row_weights[row] = chosen.weight;
}

inline void close_rows(const SortedRows& out, Offsets totals, int thread, int threads) {
  if (thread == 0) *out.total = totals.rows;
  close_table(out.tiles, totals.tiles, thread, threads);
}

}  // namespace narrowmm::stages
