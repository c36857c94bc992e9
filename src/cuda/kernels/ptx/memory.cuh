// Asynchronous copies, and shared-memory loads and stores by 32-bit offset.
#pragma once

#include <cstdint>

namespace narrowmm::ptx {

template <int kBytes>
inline constexpr char kCacheLevel[] = {'c', kBytes == 16 ? 'g' : 'a', 0};

// Copies kBytes (4 or 16), of which the first `valid_bytes` come from `from` and the rest are zero.
template <int kBytes>
inline void copy_async(uint32_t to, const void* from, int valid_bytes) {
  asm volatile("cp.async.%4.shared.global.L2::128B [%0], [%1], %3, %2;" ::"r"(to), "l"(from),
               "r"(valid_bytes), "n"(kBytes), "C"(kCacheLevel<kBytes>)
               : "memory");
}

// Copies kBytes if `wanted`, as zeros unless `valid`. Loaders are bound by latency, and with the
// conditions in here the compiler emits one instruction.
template <int kBytes>
inline void copy_async_if(uint32_t to, const void* from, bool wanted, bool valid) {
  asm volatile(
      "{.reg .pred wanted, zero; setp.ne.u32 wanted, %2, 0; setp.eq.u32 zero, %3, 0;"
      " @wanted cp.async.%5.shared.global [%0], [%1], %4, zero;}" ::"r"(to),
      "l"(from), "r"(uint32_t{wanted}), "r"(uint32_t{valid}), "n"(kBytes), "C"(kCacheLevel<kBytes>)
      : "memory");
}

// Hides how an address was made, so that the compiler keeps it instead of making it again.
template <class T>
inline void keep(const T*& address) {
  asm volatile("" : "+l"(address));
}

inline void keep(uint32_t& address) { asm volatile("" : "+r"(address)); }

inline void wait_for_copies() { asm volatile("cp.async.wait_all;" ::: "memory"); }

// An L2 policy. Data that is read once should not push out what the next kernel needs.
inline uint64_t cache_policy(bool read_once) {
  uint64_t once;
  uint64_t shared;
  asm("createpolicy.fractional.L2::evict_first.b64 %0;" : "=l"(once));
  asm("createpolicy.fractional.L2::evict_normal.b64 %0;" : "=l"(shared));
  return read_once ? once : shared;
}

// Copies 16 bytes that are read only once, as zeros unless `valid`. `to` must not end in adding a
// value that the warp shares: ptxas 13.0 then emits an illegal instruction, which scan-wgmma finds.
inline void copy_async_once(uint32_t to, const void* from, bool valid) {
  asm volatile(
      "{.reg .pred zero; setp.eq.u32 zero, %2, 0;"
      " cp.async.cg.shared.global.L2::cache_hint [%0], [%1], 16, zero, %3;}" ::"r"(to),
      "l"(from), "r"(uint32_t{valid}), "l"(cache_policy(true))
      : "memory");
}

inline void copy_bulk(uint32_t to, const void* from, int bytes, uint32_t barrier, uint64_t policy) {
  asm volatile(
      "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint"
      " [%0], [%1], %2, [%3], %4;" ::"r"(to),
      "l"(from), "r"(bytes), "r"(barrier), "l"(policy)
      : "memory");
}

inline void prefetch_bulk(const void* from, int bytes) {
  asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(from), "r"(bytes));
}

// kInRuns: the map has TensorMapShape::row_runs, and at.y is a multiple of 32.
template <bool kInRuns = false>
void copy_box(uint32_t to, const void* map, int3 at, uint32_t barrier, uint64_t policy) {
  if constexpr (kInRuns) {
    asm volatile(
        "cp.async.bulk.tensor.5d.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint"
        " [%0], [%1, {%2, %7, %7, %3, %4}], [%5], %6;" ::"r"(to),
        "l"(map), "r"(at.x), "r"(at.y / 32), "r"(at.z), "r"(barrier), "l"(policy), "r"(0)
        : "memory");
  } else {
    asm volatile(
        "cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint"
        " [%0], [%1, {%2, %3, %4}], [%5], %6;" ::"r"(to),
        "l"(map), "r"(at.x), "r"(at.y), "r"(at.z), "r"(barrier), "l"(policy)
        : "memory");
  }
}

// To the same offsets, the barrier's too, in both blocks of a cluster.
inline void copy_box_to_pair(uint32_t to, const void* map, int3 at, uint32_t barrier,
                             uint64_t policy) {
  asm volatile(
      "cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes"
      ".multicast::cluster.L2::cache_hint [%0], [%1, {%2, %3, %4}], [%5], %6, %7;" ::"r"(to),
      "l"(map), "r"(at.x), "r"(at.y), "r"(at.z), "r"(barrier), "h"(uint16_t{3}), "l"(policy)
      : "memory");
}

template <bool kInRuns>
void prefetch_box(const void* map, int3 at) {
  if constexpr (kInRuns) {
    asm volatile(
        "cp.async.bulk.prefetch.tensor.5d.L2.global [%0, {%1, %4, %4, %2, %3}];" ::"l"(map),
        "r"(at.x), "r"(at.y / 32), "r"(at.z), "r"(0));
  } else {
    asm volatile("cp.async.bulk.prefetch.tensor.3d.L2.global [%0, {%1, %2, %3}];" ::"l"(map),
                 "r"(at.x), "r"(at.y), "r"(at.z));
  }
}

// Leaves 128 aligned bytes undefined.
inline void discard_line(const void* line) {
  asm volatile("discard.global.L2 [%0], 128;" ::"l"(line) : "memory");
}

inline void prefetch_tensor_map(const void* map) {
  asm volatile("prefetch.tensormap [%0];" ::"l"(map));
}

// Zero-extends 1, 2 or 4 bytes.
template <int kBytes>
inline uint32_t load_shared(uint32_t from) {
  uint32_t value;
  if constexpr (kBytes == 1) {
    asm volatile("ld.shared.u8 %0, [%1];" : "=r"(value) : "r"(from) : "memory");
  } else if constexpr (kBytes == 2) {
    asm volatile("ld.shared.u16 %0, [%1];" : "=r"(value) : "r"(from) : "memory");
  } else {
    asm volatile("ld.shared.u32 %0, [%1];" : "=r"(value) : "r"(from) : "memory");
  }
  return value;
}

inline uint2 load_shared8(uint32_t from) {
  uint2 v;
  asm volatile("ld.shared.v2.u32 {%0, %1}, [%2];" : "=r"(v.x), "=r"(v.y) : "r"(from) : "memory");
  return v;
}

inline uint4 load_shared16(uint32_t from) {
  uint4 v;
  asm volatile("ld.shared.v4.u32 {%0, %1, %2, %3}, [%4];"
               : "=r"(v.x), "=r"(v.y), "=r"(v.z), "=r"(v.w)
               : "r"(from)
               : "memory");
  return v;
}

inline void store_shared(uint32_t to, float value) {
  asm volatile("st.shared.f32 [%0], %1;" ::"r"(to), "f"(value) : "memory");
}

// The low half of `value`.
inline void store_shared2(uint32_t to, uint32_t value) {
  asm volatile("st.shared.u16 [%0], %1;" ::"r"(to), "r"(value) : "memory");
}

inline void store_shared8(uint32_t to, uint2 v) {
  asm volatile("st.shared.v2.u32 [%0], {%1, %2};" ::"r"(to), "r"(v.x), "r"(v.y) : "memory");
}

inline void store_shared16(uint32_t to, const float* v) {
  asm volatile("st.shared.v4.f32 [%0], {%1, %2, %3, %4};" ::"r"(to), "f"(v[0]), "f"(v[1]),
               "f"(v[2]), "f"(v[3])
               : "memory");
}

inline void store_shared16(uint32_t to, uint4 v) {
  asm volatile("st.shared.v4.u32 [%0], {%1, %2, %3, %4};" ::"r"(to), "r"(v.x), "r"(v.y), "r"(v.z),
               "r"(v.w)
               : "memory");
}

// Reads the same offset in block `rank` of the cluster.
inline float4 load_from_block(uint32_t from, int rank) {
  float4 v;
  asm volatile(
      "{.reg .u32 at; mapa.shared::cluster.u32 at, %4, %5;"
      " ld.shared::cluster.v4.f32 {%0, %1, %2, %3}, [at];}"
      : "=f"(v.x), "=f"(v.y), "=f"(v.z), "=f"(v.w)
      : "r"(from), "r"(rank)
      : "memory");
  return v;
}

// Four 8 x 8 matrices of 16-bit values. Lane l gives the address of row l % 8 of matrix l / 8.
inline void load_matrices(uint32_t (&m)[4], uint32_t row) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(m[0]), "=r"(m[1]), "=r"(m[2]), "=r"(m[3])
               : "r"(row)
               : "memory");
}

// The reverse. Hopper only.
inline void store_matrices(uint32_t row, const uint32_t (&m)[4]) {
  asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(row),
               "r"(m[0]), "r"(m[1]), "r"(m[2]), "r"(m[3])
               : "memory");
}

// The same on any card, transposing each matrix.
inline void store_matrices_transposed(uint32_t row, const uint32_t (&m)[4]) {
#if NARROWMM_HOPPER
  asm volatile("stmatrix.sync.aligned.m8n8.x4.trans.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(row),
               "r"(m[0]), "r"(m[1]), "r"(m[2]), "r"(m[3])
               : "memory");
#else
  const int lane = threadIdx.x % 32;
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    const uint32_t to = __shfl_sync(~0U, row, i * 8 + lane / 4) + lane % 4 * 4;
    asm volatile(
        "{.reg .b32 t; movmatrix.sync.aligned.m8n8.trans.b16 t, %1; st.shared.b32 [%0], t;}" ::"r"(
            to),
        "r"(m[i])
        : "memory");
  }
#endif
}

}  // namespace narrowmm::ptx
