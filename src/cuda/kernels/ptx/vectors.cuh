// The inline PTX of the kernels around a GEMM.
#pragma once

#include <cstdint>

namespace narrowmm::stages {

template <class T>
T* dynamic_shared() {
  extern __shared__ uint4 stage_shared_memory[];
  return reinterpret_cast<T*>(stage_shared_memory);
}

// A barrier for the block, or for its whole cluster if `clustered`.
inline void sync_cluster(bool clustered) {
#if NARROWMM_HOPPER
  if (clustered) {
    __syncwarp();
    asm volatile("barrier.cluster.arrive.aligned;\nbarrier.cluster.wait.aligned;" ::: "memory");
    return;
  }
#endif
  __syncthreads();
}

// The same place in the shared memory of the cluster's first block.
template <class T>
T* in_first_block(T* shared, bool clustered) {
#if NARROWMM_HOPPER
  if (clustered) asm volatile("mapa.u64 %0, %0, 0;" : "+l"(shared));
#endif
  return shared;
}

// Safe before wait_for_predecessor(): L2 is coherent, and no value is read.
inline void prefetch_to_l2(const void* address) {
  asm volatile("prefetch.global.L2 [%0];" ::"l"(address));
}

// 1 / x, correctly rounded for magnitudes from 2^-120 to 2^120. These are the steps of the
// compiler's own division, without the branch that keeps two divisions from overlapping.
inline float reciprocal_in_range(float x) {
  float estimate;
  asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(estimate) : "f"(x));
  return __fmaf_rn(estimate, __fmaf_rn(-x, estimate, 1.0f), estimate);
}

inline uint32_t round_to_fp16_pair(float low, float high) {
  uint32_t pair;
  asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  return pair;
}

inline uint32_t round_to_bf16_pair(float low, float high) {
  uint32_t pair;
  asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  return pair;
}

}  // namespace narrowmm::stages
