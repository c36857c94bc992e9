// Reads what a packed row has in one chunk beside its codes, for the format's decode_chunk().
#pragma once

#include "cuda/kernels/ptx/memory.cuh"
#include "numerics/addressing.h"
#include "numerics/pairs.h"

namespace narrowmm {

// Takes the addresses in shared memory of Blocks::scales_offset() and zero_points_offset().
template <class F, int kScaleBytes>
formats::ChunkScales load_chunk_scales(uint32_t scales, uint32_t zero_points) {
  formats::ChunkScales stored;
  if constexpr (kScaleBytes == 8) {
    const uint2 both = ptx::load_shared8(scales);
    stored = {both.x, both.y};
  } else {
    stored.low = ptx::load_shared<kScaleBytes>(scales);
  }
  if constexpr (F::kHasZeroPoints) stored.zero_points = ptx::load_shared<1>(zero_points);
  return stored;
}

}  // namespace narrowmm
