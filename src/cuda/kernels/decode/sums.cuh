// A window's products, from units to sums.
//
// Shared memory has a sum for each tile, row and member. The warp that starts a tile writes it.
// One that takes over in the middle of a tile, as only its first run can, has a spare tile of its
// own.
#pragma once

#include "cuda/kernels/decode/ring.cuh"
#include "cuda/kernels/decode/vectors.cuh"

namespace narrowmm::stages::decode {

template <class V>
float* sums_of(int tile, int row) {
  return shared_at<float>(V::kSumsOffset) + (tile * kTileRows + row) * kGroupSlots;
}

template <class V, bool kOfTokens>
void multiply_window(const Params& params, const Share& share, const Window<V>& window, int warp,
                     Ring<V>& ring, const Vectors<V, kOfTokens>& vectors) {
  for (Runs<V> runs(params, window, warp); !runs.empty();) {
    const unsigned lane = thread_again() % kWarpLanes;
    const Run run = runs.take(params, warp);
    const Group group = window.tile(share, run.tile).group;
    const uint32_t vector = shared_address(V::kVectorsOffset) + lane % 8 * 16 +
                            vectors.first_span(group, lane / 8) * kSpanBytes;
    const int scales = V::kScalesVectors ? vectors.first_span(group, lane % kGroupSlots) : 0;
    float sum = 0;
    unsigned column = run.first_step * V::kUnitColumns;
    const unsigned end = column + run.steps * V::kUnitColumns;
#pragma unroll 1
    do {
      const float scale = V::kScalesVectors ? vectors.scale(scales + column / kSpanColumns) : 1;
      sum += scale * V::Units::multiply(ring.wait(), vector + 2 * column);
      ring.refill();
      column += V::kUnitColumns;
    } while (column < end);
    sums_of<V>(run.first_step == 0 ? run.tile : kWindowTiles + warp, 0)[lane] = sum;
  }
}

}  // namespace narrowmm::stages::decode
