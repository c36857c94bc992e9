// A warp's own ring of units. The warp copies what it will multiply itself, kDepth units ahead, so
// that no warp waits for another.
#pragma once

#include "cuda/kernels/decode/variant.cuh"

namespace narrowmm::stages::decode {

// Loads::copy_next(address) starts to copy the warp's next unit, if there is one.
template <class V, class Loads>
class Ring {
 public:
  Ring(Loads loads, int warp) : loads_(loads), oldest_(shared_address(warp * V::kUnitBytes)) {}

  // Starts some of the first kDepth loads.
  void fill(int units) {
#pragma unroll 1
    for (int i = 0; i < units; ++i) refill();
  }

  // Multiplies the oldest unit as Units::multiply() does, and loads the next in its place.
  float multiply(uint32_t vector) {
    asm volatile("cp.async.wait_group %0;" ::"n"(V::kDepth - 1) : "memory");
    __syncwarp();
    const float product = V::Units::multiply(oldest_, vector);
    __syncwarp();
    refill();
    return product;
  }

 private:
  // Past the last unit, empty groups keep the count right.
  void refill() {
    loads_.copy_next(oldest_);
    asm volatile("cp.async.commit_group;" ::: "memory");
    oldest_ += V::kWarps * V::kUnitBytes;
    if (oldest_ >= shared_address(V::kRingBytes)) oldest_ -= V::kRingBytes;
  }

  Loads loads_;
  uint32_t oldest_;
};

}  // namespace narrowmm::stages::decode
