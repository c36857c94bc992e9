// The second launch of sort_slots(): rows in the order of their slots, padded to whole tiles.
#pragma once

#include "cuda/kernels/route/dispatch_many.cuh"

namespace narrowmm::stages {

inline void clear_rows(const SortedSlots& out, int64_t begin, int64_t end, int64_t step) {
  for (int64_t row = begin; row < end; row += step) out.row_to_slot[row] = out.route[row] = -1;
}

// out.tiles.capacity is max_tiles. Blocks take turns over each expert's tiles and padding.
template <int kThreads>
__global__ void __launch_bounds__(kThreads)
    sort_slots_kernel(const __grid_constant__ ManyTokensParams params) {
  release_successor();
  const SortedSlots& out = params.padded;
  const int64_t tile_rows = out.tile_rows;
  const Share share(params);
  wait_for_predecessor();
  share.sum_counts(params);
  const Offsets totals = scan_experts(
      share.totals, params.source.batches(), out.tile_rows,
      [&](int expert, int rows, Offsets before) {
        const int64_t first_row = before.tiles * tile_rows;
        const int end_tile = before.tiles + tiles_for(rows, out.tile_rows);
        share.cursors[expert] += static_cast<int32_t>(first_row);
        if (blockIdx.x == 0) out.counts[expert] = rows;
        for (int64_t tile = before.tiles + blockIdx.x; tile < end_tile; tile += gridDim.x) {
          out.tile_batch[tile] = expert;
          out.tile_limit[tile] =
              static_cast<int32_t>(at_most((tile + 1) * tile_rows, first_row + rows));
        }
        clear_rows(out, first_row + rows + blockIdx.x, end_tile * tile_rows, gridDim.x);
      });
  __syncthreads();
  share.place_in_order(out.slot_to_row, [&](int64_t slot, int, int row) {
    if (row < 0) return;
    out.slot_to_row[slot] = row;
    out.row_to_slot[row] = static_cast<int32_t>(slot);
    out.route[row] = params.source.token_of(slot);
  });

  const int max_tiles = params.out.tiles.capacity;
  clear_rows(out, totals.tiles * tile_rows + grid_thread(), max_tiles * tile_rows, grid_threads());
  for (int64_t tile = totals.tiles + grid_thread(); tile < max_tiles; tile += grid_threads()) {
    out.tile_batch[tile] = 0;
    out.tile_limit[tile] = 0;
  }
  if (grid_thread() == 0) {
    *out.live_tiles = totals.tiles;
    *out.padded_rows = totals.tiles * out.tile_rows;
  }
}

}  // namespace narrowmm::stages
