// Split-K within a cluster. Each block leaves its sums in its own idle stages; then the blocks
// share out the tile, and each adds up its part in rank order, so the bits never vary.
#pragma once

#include "cuda/kernels/gemm/mainloop/mainloop.cuh"

namespace narrowmm {

template <class G>
struct SplitSums {
  static uint32_t address(int slab, int group) {
    return shared_base() + ((group * G::kSlabs + slab) * G::kMathThreads + threadIdx.x) * 16;
  }

  static void publish(const Sums<G>& sums, int tokens) {
    ptx::sync_threads<G::kMathThreads>(kMathBarrier);  // nobody reads the stages any more
#pragma unroll
    for (int group = 0; group < G::kTokens / 8; ++group) {
      if (group * 8 >= tokens) break;
#pragma unroll
      for (int slab = 0; slab < G::kSlabs; ++slab) {
        ptx::store_shared16(address(slab, group), sums.slabs[slab] + 4 * group);
      }
    }
    ptx::cluster_arrive_sharing();
    ptx::cluster_wait();
  }

  static bool is_mine(int part) {
    return (part + threadIdx.x / 32) % G::kSplit == blockIdx.x % G::kSplit;
  }

  static float4 total(int slab, int group) {
    float4 parts[G::kSplit];
#pragma unroll
    for (int rank = 0; rank < G::kSplit; ++rank) {
      parts[rank] = ptx::load_from_block(address(slab, group), rank);
    }
    float4 sum = parts[0];
#pragma unroll
    for (int rank = 1; rank < G::kSplit; ++rank) {
      sum = {sum.x + parts[rank].x, sum.y + parts[rank].y, sum.z + parts[rank].z,
             sum.w + parts[rank].w};
    }
    return sum;
  }

  // No block may refill its stages, or exit, while another reads them.
  static void finish() {
    ptx::fence_async_proxy();
    ptx::cluster_arrive_relaxed();
    ptx::cluster_wait();
  }

  // The loading warps' side of publish() and finish().
  static void stand_by() {
    __syncwarp();
    ptx::cluster_arrive_relaxed();
    ptx::cluster_wait();
    finish();
  }
};

}  // namespace narrowmm
