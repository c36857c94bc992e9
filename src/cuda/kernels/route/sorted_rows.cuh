// The steps that sorting few tokens and sorting many have in common.
#pragma once

#include "cuda/kernels/common/tile_table.cuh"
#include "cuda/kernels/route/dispatch_params.h"
#include "numerics/addressing.h"

namespace narrowmm::stages {

struct alignas(8) Offsets {
  int rows;
  int tiles;
};

// Calls visit(expert, its rows, Offsets of the earlier experts) in one thread for each expert, and
// returns the totals. The whole block calls this, and `counts` is complete.
template <class Visit>
Offsets scan_experts(const int32_t* counts, int experts, int token_tile, Visit visit) {
  __shared__ Offsets warp_totals[kWarpLanes];
  Offsets totals{0, 0};
#pragma unroll 1
  for (int first = 0; first < experts; first += blockDim.x) {
    const int expert = first + threadIdx.x;
    const int rows = expert < experts ? counts[expert] : 0;
    const int tiles = tiles_for(rows, token_tile);
    const Offsets through{sum_through_lane(rows), sum_through_lane(tiles)};
    if (first > 0) __syncthreads();
    if (lane_index() == kWarpLanes - 1) warp_totals[warp_index()] = through;
    __syncthreads();
    const auto sum_over_warps = [&](int warps) {
      const Offsets own = lane_index() < warps ? warp_totals[lane_index()] : Offsets{0, 0};
      return Offsets{totals.rows + __reduce_add_sync(kAllLanes, own.rows),
                     totals.tiles + __reduce_add_sync(kAllLanes, own.tiles)};
    };
    const Offsets earlier = sum_over_warps(warp_index());
    totals = sum_over_warps(block_warps());
    if (expert < experts) {
      visit(expert, rows,
            Offsets{earlier.rows + through.rows - rows, earlier.tiles + through.tiles - tiles});
    }
  }
  return totals;
}

// `row` is -1 for a slot that is not local.
inline void place_slot(const SortedRows& out, int slot, int token, Slot chosen, int row) {
  out.slot_to_row[slot] = row;
  const float scale = chosen.expert < out.routed_experts ? out.output_scale : 1.0f;
  const float weight = out.row_weights ? scale : scale * chosen.weight;
  out.slot_weights[slot] = weight;
  if (row < 0) return;
  out.row_to_token[row] = token;
  out.row_batch[row] = chosen.expert;
  if (out.row_targets) out.row_targets[row] = {token, weight};
  if (out.row_weights) {
    out.row_weights[row] = chosen.weight * formats::read_vector(out.token_scale, 0, token, 1);
  }
}

inline void close_rows(const SortedRows& out, Offsets totals, int thread, int threads) {
  if (thread == 0) *out.total = totals.rows;
  close_table(out.tiles, totals.tiles, thread, threads);
}

}  // namespace narrowmm::stages
