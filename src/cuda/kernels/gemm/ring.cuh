// The ring of stages between the warps that load and the warps that multiply.
//
// Paired blocks write into each other's stages, so they go round in step: a stage is empty only
// when the math warps of both have let go of it.
#pragma once

#include "cuda/kernels/gemm/traits.cuh"
#include "cuda/kernels/ptx/mma.cuh"
#include "cuda/kernels/ptx/sync.cuh"

namespace narrowmm {

// One lane speaks for its warp, after __syncwarp(). racecheck does not follow that step, so it is
// run with every lane arriving.
#ifdef NARROWMM_EVERY_LANE_ARRIVES
inline constexpr int kLanesPerArrival = 1;
#else
inline constexpr int kLanesPerArrival = 32;
#endif

// A position in the ring. Each thread keeps its own.
template <class G>
class Stage {
 public:
  // A stage is full when every loader's copies and the copy engine's have landed, and empty when
  // every math warp has let go of it. Syncs the block.
  static void set_up_ring() {
    if (threadIdx.x < G::kStages) {
      Stage stage;
      stage.index_ = threadIdx.x;
      constexpr int kEach = G::kLoadersWriteRatios ? 2 : 1;  // stores take an arrival of their own
      ptx::barrier_init(stage.full_barrier(), kEach * G::kLoaderThreads + NARROWMM_HOPPER);
      ptx::barrier_init(stage.empty_barrier(),
                        G::kTile.cluster_tiles() * G::kMathThreads / kLanesPerArrival);
      ptx::fence_async_proxy();
    }
    __syncthreads();
    if constexpr (G::kPaired) {
      ptx::cluster_arrive_sharing();
      ptx::cluster_wait();
    }
  }

  // For the loading warps, at their end. A block must not exit while its partner still writes to
  // it.
  void wait_for_partner() {
#pragma unroll 1
    for (int i = 0; i < G::kStages; ++i, advance()) wait_empty();
  }

  void advance() {
    if (++index_ == G::kStages) {
      index_ = 0;
      lap_parity_ ^= 1;
    }
  }

  void wait_empty() const { ptx::barrier_wait(empty_barrier(), lap_parity_ ^ 1); }
  // Does not wait, so its latency can pass behind other work.
  bool is_full() const { return ptx::barrier_has_passed(full_barrier(), lap_parity_); }
  // Enough for the thread's own reads.
  void wait_landed() const { ptx::barrier_wait(full_barrier(), lap_parity_); }
  void wait_full(bool known_full = false) const {
    if (__builtin_expect(!known_full, 0)) wait_landed();
    // Where wgmma reads the tokens, it reads what cp.async wrote.
    if (!G::kGeometry.warp_mma && (!G::kTile.flipped || G::kTile.flips_in_place()))
      ptx::fence_async_proxy();
  }
  void release(bool wanted = true) const { release(index_, wanted); }
  void release_previous(bool wanted) const {
    release(index_ == 0 ? G::kStages - 1 : index_ - 1, wanted);
  }

  uint32_t full_barrier() const { return at(G::kGeometry.barriers_at, 16); }
  uint32_t tokens() const { return at(0, G::kGeometry.token_stage_bytes); }
  // The MMA's handle on the tokens from `position`, which counts through the stage's chunks.
  uint32_t operand(int position) const {
    return ptx::shared_operand(tokens()) + position * ptx::kOperandStep;
  }
  uint32_t weights() const { return at(G::kGeometry.weights_at, G::kGeometry.weight_stage_bytes); }
  uint32_t side() const { return at(G::kGeometry.side_at, G::kGeometry.side_stage_bytes); }
  uint32_t token_scales() const {
    return at(G::kGeometry.token_scales_at, G::kGeometry.token_scale_stage_bytes);
  }

 private:
  uint32_t at(int array, int stage_bytes) const {
    return shared_base() + array + index_ * stage_bytes;
  }
  uint32_t empty_barrier() const { return full_barrier() + 8; }
  static void release(uint32_t index, bool wanted) {
    __syncwarp();
    const bool speaks =
        NARROWMM_HOPPER && kLanesPerArrival > 1 ? ptx::elected() : lane() % kLanesPerArrival == 0;
    const uint32_t barrier = shared_base() + G::kGeometry.barriers_at + index * 16 + 8;
    ptx::barrier_arrive_if(barrier, wanted && speaks);
    if constexpr (G::kPaired)
      ptx::barrier_arrive_in_block_if(barrier, ~blockIdx.x % 2, wanted && speaks);
  }

  uint32_t index_ = 0;
  uint32_t lap_parity_ = 0;
};

// The block's barriers. The last is the first of one for each warpgroup.
enum BlockBarrier : uint32_t { kMathBarrier = 1, kWarpgroupBarrier = 2 };

template <class G>
void sync_warpgroup() {
  ptx::sync_threads<128>(kWarpgroupBarrier + (G::kTile.warpgroups == 1 ? 0 : Thread().warp / 4));
}

template <class G>
int loader_thread() {
  return threadIdx.x % G::kLoaderThreads;
}

// Issuing a bulk copy takes a warp some 50 cycles, so the loading warps take turns. The shuffle
// tells ptxas that the warp agrees, as the copy engine needs.
template <class G>
int loader_warp() {
  return G::kLoaderWarps == 1 ? 0 : __shfl_sync(~0U, loader_thread<G>() / 32, 0);
}

}  // namespace narrowmm
