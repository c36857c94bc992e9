// The tensor cores, by mma.sync, and by start_mmas(): wgmma on Hopper, mma.sync elsewhere.
//
// Both multiply a warp's 16 weight rows, held in registers, by a chunk of tokens in shared memory:
// 128 bytes per token, its 16-byte pieces XORed with the token's index modulo 8. Both leave lane l
// with sums[4 * group + 2 * half + i] for weight row 8 * half + l / 4, token 8 * group + 2 * (l %
// 4) + i. A flipped tile passes its tokens as the weights, and its weights as the tokens.
#pragma once

#include "cuda/kernels/ptx/memory.cuh"
#include "numerics/formats/trait.h"

#if NARROWMM_HOPPER
#include "cuda/kernels/ptx/wgmma.cuh"
#endif

namespace narrowmm {

// One chunk of a warp's 16 rows: four MMAs, or two sparse ones that each span twice the columns.
struct Fragments {
  uint32_t a[4][4];
  uint32_t metadata[2];

  // Register i of one row, in column order.
  uint32_t& at(int half, int i) { return a[i / 2][i % 2 * 2 + half]; }

  // Keeps the compiler from putting off the decoding until the MMA that needs it.
  void pin() {
#pragma unroll
    for (int i = 0; i < 16; ++i) asm volatile("" : "+r"(a[i / 4][i % 4])::"memory");
  }

  // Stores that never run, which ptxas cannot know. Unlike pin(), they reach it.
  void seem_used(int not_negative) const {
#pragma unroll
    for (const auto& four : a) {
      if (not_negative < 0) ptx::store_shared16(0, uint4{four[0], four[1], four[2], four[3]});
    }
  }
};

namespace ptx {

template <Format kElement>
struct WarpMmaText {
  static constexpr char kShape[] = "m16n8k16.row.col.f32.bf16.bf16.f32";
};
template <>
struct WarpMmaText<Format::kFp16> {
  static constexpr char kShape[] = "m16n8k16.row.col.f32.f16.f16.f32";
};
template <>
struct WarpMmaText<formats::kE4m3Element> {
  static constexpr char kShape[] = "m16n8k32.row.col.f32.e4m3.e4m3.f32";
};

template <Format kElement>
inline void mma(float* d, const uint32_t (&a)[4], uint32_t b0, uint32_t b1) {
  asm volatile("mma.sync.aligned.%10 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};"
               : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])
               : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1),
                 "C"(WarpMmaText<kElement>::kShape));
}

// MMAs [kFirst, kLast) of a chunk, by mma.sync. Without kAdd, they overwrite the sums.
//
// Columns may be in any order that both sides share. With kInWords, a lane has 8 adjacent ones of
// every 32, as a word of unpacked 4-bit weights does.
template <Format kElement, int kWidth, bool kAdd, int kFirst = 0, int kLast = 4,
          bool kInWords = false>
inline void warp_mmas(float* sums, const Fragments& weights, uint32_t tokens) {
  const int lane = threadIdx.x % 32;
  const int token = kInWords ? lane / 4 : lane % 8;
  const uint32_t row = tokens + token * 128 + ((kInWords ? lane % 4 : lane / 8) ^ token) * 16;
  if constexpr (!kAdd) {
#pragma unroll
    for (int i = 0; i < kWidth / 2; ++i) sums[i] = 0;
  }
#pragma unroll
  for (int j = kFirst / 2 * 2; j < kLast; j += 2) {  // one load serves two MMAs
#pragma unroll
    for (int group = 0; group < kWidth / 8; ++group) {
      uint32_t b[4];
      const uint32_t at = (row ^ j * 32) + group * 1024;
      if constexpr (kInWords) {
        const uint4 run = load_shared16(at);
        b[0] = run.x, b[1] = run.y, b[2] = run.z, b[3] = run.w;
      } else {
        load_matrices(b, at);
      }
      if (j >= kFirst) mma<kElement>(sums + 4 * group, weights.a[j], b[0], b[1]);
      if (j + 1 < kLast) mma<kElement>(sums + 4 * group, weights.a[j + 1], b[2], b[3]);
    }
  }
}

#if NARROWMM_HOPPER

template <Format kElement>
struct MmaText {
  static constexpr char kShape[] = "k16.f32.bf16.bf16";
  static constexpr char kSparseShape[] = "k32.f32.bf16.bf16";
  static constexpr char kTail[] = ", 0";
};
template <>
struct MmaText<Format::kFp16> {
  static constexpr char kShape[] = "k16.f32.f16.f16";
  static constexpr char kSparseShape[] = "k32.f32.f16.f16";
  static constexpr char kTail[] = ", 0";
};
template <>
struct MmaText<formats::kE4m3Element> {
  static constexpr char kShape[] = "k32.f32.e4m3.e4m3";
  static constexpr char kSparseShape[] = "k64.f32.e4m3.e4m3";
  static constexpr char kTail[] = " ";
};

// The low half of a matrix descriptor: the address / 16. Stepping it alone needs no carry.
inline uint32_t shared_operand(uint32_t address) { return (address & 0x3FFFF) >> 4 | 1U << 16; }

// Adds the high half: 1024 bytes between groups of 8 tokens, 128-byte swizzle.
inline uint64_t descriptor(uint32_t operand) {
  uint64_t both;
  asm("mov.b64 %0, {%1, 0x40000040};" : "=l"(both) : "r"(operand));
  return both;
}
inline constexpr int kOperandStep = 128 / 16;  // from one row of B to the next

// Starts what warp_mmas() does, for the whole warpgroup.
template <Format kElement, bool kSparse, int kWidth, bool kAdd, int kFirst = 0, int kLast = 4>
inline void start_mmas(float* sums, const Fragments& weights, uint32_t b) {
  using Text = MmaText<kElement>;
  asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
  if constexpr (kSparse) {
    constexpr int kSecondPick = kElement == formats::kE4m3Element ? 0 : 1;
    Wgmma<kWidth>::template sparse<Text, kAdd, 0>(sums, weights.a[0], descriptor(b),
                                                  weights.metadata[0]);
    Wgmma<kWidth>::template sparse<Text, true, kSecondPick>(sums, weights.a[1], descriptor(b + 4),
                                                            weights.metadata[1]);
  } else {
    Wgmma<kWidth>::template dense<Text, kAdd>(sums, weights.a[kFirst], descriptor(b + 2 * kFirst));
#pragma unroll
    for (int j = kFirst + 1; j < kLast; ++j) {
      Wgmma<kWidth>::template dense<Text, true>(sums, weights.a[j], descriptor(b + 2 * j));
    }
  }
  asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
}

// The same with `a` in shared memory too, for kSlabs slabs that lie `slab_step` apart.
template <Format kElement, int kWidth, bool kAdd, int kMmas = 4, int kSlabs, int kCount>
inline void start_shared_mmas(float (&sums)[kSlabs][kCount], uint32_t a, uint32_t b,
                              uint32_t slab_step = 0) {
  using Text = MmaText<kElement>;
  asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
#pragma unroll
  for (int slab = 0; slab < kSlabs; ++slab, a += slab_step) {
    Wgmma<kWidth>::template dense<Text, kAdd>(sums[slab], descriptor(a), descriptor(b));
#pragma unroll
    for (int j = 1; j < kMmas; ++j) {
      Wgmma<kWidth>::template dense<Text, true>(sums[slab], descriptor(a + 2 * j),
                                                descriptor(b + 2 * j));
    }
  }
  asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
}

// Returns when at most kPending calls of start_mmas() are unfinished.
template <int kPending>
inline void wait_for_mmas() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(kPending) : "memory");
}

#else

inline uint32_t shared_operand(uint32_t address) { return address; }
inline constexpr int kOperandStep = 128;

template <Format kElement, bool kSparse, int kWidth, bool kAdd, int kFirst = 0, int kLast = 4>
inline void start_mmas(float* sums, const Fragments& weights, uint32_t tokens) {
  static_assert(!kSparse);
  warp_mmas<kElement, kWidth, kAdd, kFirst, kLast>(sums, weights, tokens);
}

template <Format kElement, int kWidth, bool kAdd, int kMmas = 4, int kSlabs, int kCount>
void start_shared_mmas(float (&sums)[kSlabs][kCount], uint32_t a, uint32_t b,
                       uint32_t slab_step = 0) = delete;

template <int kPending>
inline void wait_for_mmas() {}

#endif

// Keeps the compiler from reading sums above the wait that completes them.
template <int kCount>
inline void pin_sums(float* sums) {
#pragma unroll
  for (int i = 0; i < kCount; ++i) asm volatile("" : "+f"(sums[i])::"memory");
}

}  // namespace ptx
}  // namespace narrowmm
