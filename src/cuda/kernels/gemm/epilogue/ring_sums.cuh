// The weighted sum of a ring of slabs, made by the multiplying warps between two tiles, with the
// bits of finalize_kernel.
//
//   a warp that enters slab s:   counts its tiles of the slab that it leaves,
//                                draws and sums tokens of slab s - 2, until none is left,
//                                waits until slab s - depth, whose memory it needs, is summed.
//
// No wait can last: tiles are drawn in order, so those of an earlier slab all belong to blocks that
// are running, and these wait only for slabs that are earlier still.
#pragma once

#include "cuda/kernels/gemm/schedule/schedule.cuh"
#include "cuda/kernels/ptx/sync.cuh"
#include "numerics/pairs.h"

namespace narrowmm {

template <class G>
class RingSums {
 public:
  void before_tile(const GemmParams& params, const Hand& tiles) {
    if constexpr (G::kKind.row_sum == RowSum::kRing) {
      const SlabSum& sum = params.sum;
      const int channel_tile = tiles.work().channel_tile;
      if (channel_tile >= (slab() + 1) * sum.slab_tiles) {
        const int next = static_cast<uint32_t>(channel_tile) / sum.slab_tiles;
        enter(params, next);
        if (next >= sum.depth) wait_for(&sum.counters[next - sum.depth].summed, sum.jobs);
      }
      place_ += kMostSlabs;
    }
  }

  void finish(const GemmParams& params) {
    if constexpr (G::kKind.row_sum == RowSum::kRing) enter(params, params.sum.slabs + kLag - 1);
  }

 private:
  static constexpr int kLag = 2;  // by then, the last tiles of a slab have nearly always ended
  static constexpr int kRunColumns = 8;
  static constexpr int kRowsAtOnce = G::kGeometry.math_registers >= 128 ? 12 : 8;

  int slab() const { return place_ % kMostSlabs; }

  void enter(const GemmParams& params, int next) {
    add_releasing(&params.sum.counters[slab()].written, place_ / kMostSlabs);
#pragma unroll 1
    for (int whole = max(slab() + 1 - kLag, 0); whole <= next - kLag; ++whole) help(params, whole);
    place_ = next;
  }

  // After what the whole warp has read and written so far.
  static void add_releasing(uint32_t* counter, uint32_t count) {
    __syncwarp();
    if (Thread().lane == 0 && count != 0) {
      asm volatile("red.release.gpu.global.add.u32 [%0], %1;" ::"l"(counter), "r"(count)
                   : "memory");
    }
    __syncwarp();
  }

  static void wait_for(const uint32_t* counter, uint32_t count) {
#pragma unroll 1
    for (uint32_t polls = 0; !__all_sync(~0U, ptx::load_acquiring(counter) == count); ++polls) {
      __nanosleep(100);
#ifdef NARROWMM_DEBUG_TIMEOUT
      if (polls > 4'000'000) __trap();
#endif
    }
  }

  static void help(const GemmParams& params, int slab) {
    const SlabSum& sum = params.sum;
    SlabCounters& counters = sum.counters[slab];
    const int first_tile = slab * sum.slab_tiles;
    const uint32_t entries = __ldcg(&params.tiles.header->count);
    uint32_t done = 0;
#pragma unroll 1
    for (;; ++done) {
      uint32_t job = 0;
      if (Thread().lane == 0) job = atomicAdd(&counters.drawn, 1);
      job = __shfl_sync(~0U, job, 0);
      if (job >= static_cast<uint32_t>(sum.jobs)) break;
      int token = job * sum.job_tokens;
      const int end = min(token + sum.job_tokens, sum.tokens);
      Slot next = load_slot(sum, token);
      if (done == 0) {
        const uint32_t tiles = entries * min(sum.slab_tiles, params.channel_tiles - first_tile);
        wait_for(&counters.written, tiles * (G::kMathThreads / 32));
      }
#pragma unroll 1
      for (; token < end; ++token) {
        const Slot own = next;
        next = load_slot(sum, min(token + 1, end - 1));
        sum_token(params, slab, token, own);
      }
    }
    add_releasing(&counters.summed, done);
  }

  struct Slot {
    int row = -1;
    float weight = 0;
  };

  static Slot load_slot(const SlabSum& sum, int token) {
    const int lane = Thread().lane;
    if (lane >= sum.slots_per_token) return {};
    const int slot = token * sum.slots_per_token + lane;
    return {__ldcg(sum.slot_to_row + slot), __ldcg(sum.slot_weights + slot)};
  }

  static void sum_token(const GemmParams& params, int slab, int token, Slot own) {
    const SlabSum& sum = params.sum;
    const int slab_columns = sum.slab_tiles * G::kChannels;
    const int columns = min(slab_columns, params.channels - slab * slab_columns);
    const int lane_column = Thread().lane * kRunColumns;
    const char* from = static_cast<const char*>(params.out) +
                       (static_cast<uint32_t>(slab) % sum.depth * slab_columns + lane_column) * 2;
    char* to = static_cast<char*>(sum.out) + token * sum.out_row_stride_bytes +
               (slab * slab_columns + lane_column) * 2;
#pragma unroll 1
    for (int first = 0; first < columns; first += 32 * kRunColumns) {
      const bool inside = first + lane_column < columns;
      float sums[kRunColumns] = {};
#pragma unroll 1
      for (int slot = 0; slot < sum.slots_per_token; slot += kRowsAtOnce) {
        add_rows(sums, params, from + first * 2, inside, own, slot);
      }
      if (!inside) continue;
      using Pair = formats::Pair<G::kKind.out>;
      __stcs(reinterpret_cast<uint4*>(to + first * 2),
             uint4{Pair::of(sums[0], sums[1]), Pair::of(sums[2], sums[3]),
                   Pair::of(sums[4], sums[5]), Pair::of(sums[6], sums[7])});
    }
  }

  // All the loads start before the first sum.
  static void add_rows(float (&sums)[kRunColumns], const GemmParams& params, const char* from,
                       bool inside, Slot own, int first_slot) {
    static_assert(G::kKind.out == Format::kBf16 && G::kKind.vector_stores);
    const auto stride = static_cast<uint32_t>(params.out_row_stride_bytes);
    const uint32_t present = __ballot_sync(~0U, own.row >= 0) >> first_slot;
    uint4 runs[kRowsAtOnce];
#pragma unroll
    for (int i = 0; i < kRowsAtOnce; ++i) {
      const uint32_t row = __shfl_sync(~0U, own.row, first_slot + i);
      runs[i] = {0, 0, 0, 0};
      if (inside && (present >> i & 1) != 0) {
        runs[i] = __ldcg(reinterpret_cast<const uint4*>(from + uint64_t{row} * stride));
      }
    }
#pragma unroll
    for (int i = 0; i < kRowsAtOnce; ++i) {
      if ((present >> i & 1) == 0) continue;
      const float weight = __shfl_sync(~0U, own.weight, first_slot + i);
      const uint32_t pairs[] = {runs[i].x, runs[i].y, runs[i].z, runs[i].w};
#pragma unroll
      for (int j = 0; j < kRunColumns; ++j) {
        const uint32_t bits = j % 2 == 0 ? pairs[j / 2] << 16 : pairs[j / 2] & 0xffff0000U;
        sums[j] = fmaf(weight, __uint_as_float(bits), sums[j]);
      }
    }
  }

  // The slab, and kMostSlabs times the tiles begun in it: the main loop can spare one register.
  uint32_t place_ = 0;
};

}  // namespace narrowmm
