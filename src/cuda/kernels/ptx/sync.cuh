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

// With the condition in here, the compiler makes no branch.
inline void barrier_arrive_if(uint32_t barrier, bool wanted) {
  asm volatile(
      "{.reg .pred p; .reg .b64 state; setp.ne.u32 p, %1, 0;"
      " @p mbarrier.arrive.shared.b64 state, [%0];}" ::"r"(barrier),
      "r"(uint32_t{wanted})
      : "memory");
}

// The same, at that offset in block `rank` of the cluster.
inline void barrier_arrive_in_block_if(uint32_t barrier, uint32_t rank, bool wanted) {
  asm volatile(
      "{.reg .pred p; .reg .u32 at; setp.ne.u32 p, %2, 0; mapa.shared::cluster.u32 at, %0, %1;"
      " @p mbarrier.arrive.shared::cluster.b64 _, [at];}" ::"r"(barrier),
      "r"(rank), "r"(uint32_t{wanted})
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

template <bool kMayPause>
struct BarrierTest {
  static constexpr char kName[] = "test_wait";
};
template <>
struct BarrierTest<true> {
  static constexpr char kName[] = "try_wait";
};

// With kMayPause, the hardware may hold the thread for a while before it says no.
template <bool kMayPause = false>
bool barrier_has_passed(uint32_t barrier, uint32_t parity) {
  uint32_t passed;
  asm volatile("{.reg .pred p; mbarrier.%3.parity.shared.b64 p, [%1], %2; selp.u32 %0, 1, 0, p;}"
               : "=r"(passed)
               : "r"(barrier), "r"(parity), "C"(BarrierTest<kMayPause>::kName)
               : "memory");
  return passed != 0;
}

inline void barrier_wait(uint32_t barrier, uint32_t parity) {
#ifdef NARROWMM_DEBUG_TIMEOUT
  constexpr long long kTimeoutCycles = 4'000'000'000;
  const long long start = clock64();
  while (!barrier_has_passed<NARROWMM_HOPPER>(barrier, parity)) {
    if (clock64() - start > kTimeoutCycles) __trap();
  }
#else
  while (!barrier_has_passed<NARROWMM_HOPPER>(barrier, parity)) {
  }
#endif
}

// A counter in global memory. Whoever reads a count sees what was written before each step of it.
inline void count_up_releasing(uint32_t* counter) {
  asm volatile("red.release.gpu.global.add.u32 [%0], 1;" ::"l"(counter) : "memory");
}
inline uint32_t load_acquiring(const uint32_t* counter) {
  uint32_t count;
  asm volatile("ld.acquire.gpu.global.u32 %0, [%1];" : "=r"(count) : "l"(counter) : "memory");
  return count;
}

// Later loads see what has reached L2, and no older copy in this SM's L1.
inline void drop_stale_copies() {
#if NARROWMM_HOPPER && __CUDACC_VER_MAJOR__ * 100 + __CUDACC_VER_MINOR__ >= 1208
  asm volatile("fence.acquire.gpu;" ::: "memory");
#else  // the whole fence also waits for a trip to L2
  __threadfence();
#endif
}

// Orders ordinary accesses to shared memory with those of the copy engine and the tensor cores.
inline void fence_async_proxy() {
#if NARROWMM_HOPPER
  asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
#endif
}

// One of the block's 16 barriers, for `kThreads` of its threads.
template <int kThreads>
inline void sync_threads(uint32_t barrier) {
  asm volatile("bar.sync %0, %1;" ::"r"(barrier), "n"(kThreads) : "memory");
}

// True in one lane of the warp.
inline bool elected() {
  uint32_t chosen;
  asm volatile("{.reg .pred p; elect.sync _|p, 0xffffffff; selp.u32 %0, 1, 0, p;}" : "=r"(chosen));
  return chosen != 0;
}

// Publishes nothing, so it need not wait for this thread's stores.
inline void cluster_arrive_relaxed() {
  asm volatile("barrier.cluster.arrive.relaxed;" ::: "memory");
}
// Publishes only the block's own shared memory, which needs no round trip to L2.
inline void cluster_arrive_sharing() {
#if __CUDACC_VER_MAJOR__ * 100 + __CUDACC_VER_MINOR__ >= 1208
  asm volatile("fence.release.sync_restrict::shared::cta.cluster;" ::: "memory");
#else  // PTX before 8.6 has only the whole fence
  asm volatile("fence.acq_rel.cluster;" ::: "memory");
#endif
  cluster_arrive_relaxed();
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
