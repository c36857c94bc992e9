// Hands a layer's rows from its first GEMM to its second, one token tile at a time, so that the
// second fills the SMs that the first has left.
//
// The wait cannot deadlock: no block of a dependent launch starts before every block of its
// predecessor has, and those wait for nothing that comes later.
#pragma once

#include "cuda/kernels/gemm/ring.cuh"
#include "cuda/kernels/gemm/schedule/schedule.cuh"
#include "cuda/kernels/ptx/dependent_launch.cuh"

namespace narrowmm {

// A warpgroup calls this once it has stored its part of all the hand's tiles.
template <class G>
void announce_rows(const GemmParams& params, const Hand& hand) {
  sync_warpgroup<G>();
  TileEntry* entry = hand.lane_entry(params.tiles);
  if (Thread().warp % 4 == 0 && entry != nullptr) ptx::count_up_releasing(&entry->arrivals);
  __syncwarp();
}

inline bool rows_have_arrived(const GemmParams& params, const Hand& hand) {
  const TileEntry* entry = hand.lane_entry(params.tiles);
  const bool arrived =
      entry == nullptr || ptx::load_acquiring(&entry->arrivals) == params.awaited_arrivals;
  __syncwarp();
  return __all_sync(~0U, arrived);
}

// The first GEMM's end implies all its rows, so nothing depends on the counters to finish.
inline void wait_for_rows(const GemmParams& params, const Hand& hand) {
  constexpr int kMostPolls = 4096;  // some milliseconds
#pragma unroll 1
  for (int poll = 0; poll < kMostPolls; ++poll) {
    if (rows_have_arrived(params, hand)) return;
    __nanosleep(100);
  }
  wait_for_predecessor();
}

}  // namespace narrowmm
