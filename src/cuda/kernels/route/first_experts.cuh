// DRAM is idle while a layer routes. The first GEMM takes its experts in order, so the first ones'
// weights are brought to L2 meanwhile, in case they get a token.
#pragma once

#include "cuda/kernels/common/collectives.cuh"
#include "cuda/kernels/ptx/memory.cuh"
#include "cuda/kernels/route/dispatch_params.h"

namespace narrowmm::stages {

// The last warp of block `block` of `blocks` takes its share.
inline void prefetch_first_experts(const FirstExperts& first, int block, int blocks) {
#if NARROWMM_HOPPER
  if (warp_index() != block_warps() - 1) return;
#pragma unroll 1
  for (unsigned piece = block + lane_index() * blocks; piece < first.pieces;
       piece += kWarpLanes * blocks) {
    const unsigned matrix = piece / first.matrix_pieces;
    const void* data = matrix % first.matrices == 0 ? first.up : first.gate;
    ptx::prefetch_bulk(static_cast<const char*>(data) +
                           matrix / first.matrices * first.batch_stride_bytes +
                           piece % first.matrix_pieces * FirstExperts::kPieceBytes,
                       FirstExperts::kPieceBytes);
  }
#endif
}

}  // namespace narrowmm::stages
