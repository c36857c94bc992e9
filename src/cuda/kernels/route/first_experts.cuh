// DRAM is idle while a layer routes. The first GEMM takes its experts in order, so the first ones'
// weights are brought to L2 meanwhile, in case they get a token. With few tokens most get none, so
// idle blocks also route a token each, and fetch from its experts while the slots are sorted.
#pragma once

#include "cuda/kernels/common/collectives.cuh"
#include "cuda/kernels/ptx/memory.cuh"
#include "cuda/kernels/route/slots.cuh"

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

// Each block takes another part of its experts.
template <class Slots>
void prefetch_chosen_experts(const FirstExperts& first, const SlotSource& source, unsigned block,
                             unsigned blocks) {
#if NARROWMM_HOPPER
  if (first.slot_pieces == 0) return;
  const unsigned token = block % source.tokens;
  const unsigned start = first.matrices * first.matrix_pieces / blocks * block;
  const unsigned piece = start % first.matrix_pieces;
  const char* data = static_cast<const char*>(start == piece ? first.up : first.gate) +
                     uint64_t{piece} * FirstExperts::kPieceBytes;
  const int bytes = min(first.slot_pieces, first.matrix_pieces - piece) * FirstExperts::kPieceBytes;
  Slots::for_each(source, token, token + 1, [&](int /*slot*/, int64_t id, float /*weight*/) {
    const int expert = local_expert(source.placement, id);
    if (expert >= 0) ptx::prefetch_bulk(data + expert * first.batch_stride_bytes, bytes);
  });
#endif
}

}  // namespace narrowmm::stages
