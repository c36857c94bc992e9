// Barriers and fences. Shared memory is addressed by 32-bit offsets throughout.
#pragma once

#include <cstdint>

namespace narrowmm::ptx {

inline void barrier_init(uint32_t barrier, int arrivals) {
  asm volatile("mbarrier.init.shared.b64 [%0], %1;" ::"r"(barrier), "r"(arrivals) : "memory");
}

inline void barrier_arrive(uint32_t barrier) {
  asm volatile("{.reg .b64 state; mbarrier.arrive.shared.b64 state, [%0];}" ::"r"(barrier)
               : "memory");
}

// Arrives once this thread's earlier copy_async() calls have landed.
inline void barrier_arrive_after_copies(uint32_t barrier) {
  asm volatile("cp.async.mbarrier.arrive.noinc.shared.b64 [%0];" ::"r"(barrier) : "memory");
}

// Arrives, and holds the phase open until the copy engine has delivered `bytes`.
inline void barrier_arrive_expecting(uint32_t barrier, int bytes) {
  asm volatile("mbarrier.arrive.expect_tx.shared.b64 _, [%0], %1;" ::"r"(barrier), "r"(bytes)
               : "memory");
}

inline bool barrier_passed(uint32_t barrier, uint32_t parity) {
  uint32_t passed;
  asm volatile(
#if NARROWMM_HOPPER
      "{.reg .pred p; mbarrier.try_wait.parity.shared.b64 p, [%1], %2; selp.u32 %0, 1, 0, p;}"
#else
      "{.reg .pred p; mbarrier.test_wait.parity.shared.b64 p, [%1], %2; selp.u32 %0, 1, 0, p;}"
#endif
      : "=r"(passed)
      : "r"(barrier), "r"(parity)
      : "memory");
  return passed != 0;
}

inline void barrier_wait(uint32_t barrier, uint32_t parity) {
#ifdef NARROWMM_DEBUG_TIMEOUT
  constexpr long long kTimeoutCycles = 4'000'000'000;
  const long long start = clock64();
  while (!barrier_passed(barrier, parity)) {
    if (clock64() - start > kTimeoutCycles) __trap();
  }
#else
  while (!barrier_passed(barrier, parity)) {
  }
#endif
}

// Orders ordinary accesses to shared memory with those of the copy engine and the tensor cores.
inline void fence_async_proxy() {
#if NARROWMM_HOPPER
  asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
#endif
}

// A block barrier for the first `kThreads` threads only.
template <int kThreads>
inline void sync_first_threads() {
  asm volatile("bar.sync 1, %0;" ::"n"(kThreads) : "memory");
}

// True in one lane of the warp.
inline bool elected() {
  uint32_t chosen;
  asm volatile("{.reg .pred p; elect.sync _|p, 0xffffffff; selp.u32 %0, 1, 0, p;}" : "=r"(chosen));
  return chosen != 0;
}

inline void cluster_arrive() { asm volatile("barrier.cluster.arrive;" ::: "memory"); }
// Publishes nothing, so it need not wait for this thread's stores.
inline void cluster_arrive_relaxed() {
  asm volatile("barrier.cluster.arrive.relaxed;" ::: "memory");
}
inline void cluster_wait() { asm volatile("barrier.cluster.wait;" ::: "memory"); }

// A warpgroup gives registers back to the block, or takes them.
template <int kRegisters>
inline void shrink_registers() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(kRegisters));
}
template <int kRegisters>
inline void grow_registers() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(kRegisters));
}

}  // namespace narrowmm::ptx
