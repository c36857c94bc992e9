// A thread's place in its block, and the block's dynamic shared memory.
#pragma once

#include "cuda/kernels/common/collectives.cuh"
#include "cuda/kernels/decode/params.h"

namespace narrowmm::stages::decode {

// The shuffle tells the compiler that all lanes agree, so that the schedule takes none of their
// registers.
inline int uniform_warp() { return __shfl_sync(kAllLanes, warp_index(), 0); }

// For code outside the inner loop. What the compiler derives from threadIdx itself it works out
// once and keeps, in registers which that loop needs.
inline unsigned thread_again() {
  unsigned thread;
  asm volatile("mov.u32 %0, %%tid.x;" : "=r"(thread));
  return thread;
}

// This block's part of `count` things, which differs from the others' by at most one.
struct Share {
  static Share of(const Params& params, int count) {
    const int each = params.blocks.divide(count);
    const int rest = count - each * params.blocks.value;
    const int block = blockIdx.x;
    const int begin = block * each + at_most(block, rest);
    return {begin, begin + each + (block < rest ? 1 : 0)};
  }

  int begin;
  int end;
};

template <class T>
T* shared_at(int offset_bytes) {
  extern __shared__ __align__(128) char decode_shared_memory[];
  return reinterpret_cast<T*>(decode_shared_memory + offset_bytes);
}

inline uint32_t shared_address(int offset_bytes) {
  return static_cast<uint32_t>(__cvta_generic_to_shared(shared_at<char>(0))) + offset_bytes;
}

}  // namespace narrowmm::stages::decode
