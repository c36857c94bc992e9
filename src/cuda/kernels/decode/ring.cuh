// A warp's own ring of units. The warp copies what it will multiply itself, kDepth units ahead and
// across the ends of windows, so that no warp waits for another and the loads never pause.
#pragma once

#include "cuda/kernels/decode/variant.cuh"

namespace narrowmm::stages::decode {

template <class V>
class Ring {
 public:
  Ring(const Params& params, const Share& share, const Window<V>& window, int warp)
      : params_(params),
        share_(share),
        warp_(warp),
        window_(window),
        runs_(params, window, warp),
        oldest_(shared_address(warp * V::kUnitBytes)) {}

  // Starts some of the first kDepth loads.
  void fill(int units) {
#pragma unroll 1
    for (int i = 0; i < units; ++i) refill();
  }

  // The address of the oldest unit, once all lanes' parts of it have arrived.
  uint32_t wait() const {
    asm volatile("cp.async.wait_group %0;" ::"n"(V::kDepth - 1) : "memory");
    __syncwarp();
    return oldest_;
  }

  // Puts the next unit in place of the oldest. Past the last, empty groups keep the count right.
  void refill() {
    __syncwarp();
    if (steps_left_ == 0) open_next_run();
    if (steps_left_ > 0) source_.copy_next(params_, oldest_);
    --steps_left_;
    asm volatile("cp.async.commit_group;" ::: "memory");
    oldest_ += V::kWarps * V::kUnitBytes;
    if (oldest_ >= shared_address(V::kSumsOffset)) oldest_ -= V::kSumsOffset;
  }

 private:
  void open_next_run() {
    while (runs_.empty()) {
      if (window_.end >= share_.end) return;
      window_ = Window<V>::from(params_, share_, window_.end);
      runs_ = Runs<V>(params_, window_, warp_);
    }
    const Run run = runs_.take(params_, warp_);
    source_.open(params_, window_.tile(share_, run.tile), run.first_step);
    steps_left_ = run.steps;
  }

  const Params& params_;
  const Share& share_;
  int warp_;
  Window<V> window_;
  Runs<V> runs_;
  typename V::Units::Source source_{};
  int steps_left_ = 0;  // negative after the last run
  uint32_t oldest_;
};

}  // namespace narrowmm::stages::decode
