// A math warp's walk along a tile with a row that must not be rounded to BF16: see
// numerics/balance.h. It multiplies each chunk twice, the second time with what the rounding left
// out. That is slow, but trained weights have no such rows.
//
// It is a loop of its own because a branch inside the usual one costs every tile 6 to 17%.
#pragma once

#include "cuda/kernels/gemm/mainloop/mainloop.cuh"
#include "cuda/kernels/gemm/weights/row_bytes.cuh"

namespace narrowmm {

template <class G>
class LopsidedRows {
 public:
  static bool are_in_tile(const Stage<G>& stage) {
    const uint4 marks =
        ptx::load_shared16(RowBytes<G>::marks(stage) + Thread().lane * 16 % G::kRows);
    const uint32_t all = marks.x | marks.y | marks.z | marks.w;
    return __any_sync(~0U, all & packed::kLopsidedRow * 0x1010101U);
  }

  // The other rows add zeros, so that their bits do not depend on which rows share a tile.
  template <class Reader>
  static void accumulate(Sums<G>& sums, Stage<G>& stage, const Reader& weights,
                         ChunkRange<G> range) {
    const uint32_t own = own_rows(stage);
#pragma unroll 1
    for (int position = range.begin; position < range.end; ++position) {
      const int chunk = uint32_t(position) % G::kChunks;
      stage.wait_full();
#pragma unroll
      for (int slab = 0; slab < G::kSlabs; ++slab) {
        // Twice, for want of registers.
        const auto fetch = [&] { return weights.fetch(stage, position - chunk, chunk, slab); };
        Fragments fragments;
        weights.decode(fragments, fetch(), slab);
        multiply(sums.slabs[slab], fragments, stage, chunk);
        weights.keep_rests(fragments, fetch(), slab);
#pragma unroll
        for (int i = 0; i < 16; ++i) {
          if ((own >> (2 * slab + i / 8) & 1) == 0) fragments.at(i / 8, i % 8) = 0;
        }
        fragments.pin();
        multiply(sums.slabs[slab], fragments, stage, chunk);
      }
      if (chunk + 1 == G::kChunks || position + 1 == range.end) {
        stage.release();
        stage.advance();
      }
    }
  }

 private:
  // A bit for each of the thread's rows that is lopsided.
  static uint32_t own_rows(const Stage<G>& stage) {
    const Thread thread;
    uint32_t own = 0;
#pragma unroll
    for (int i = 0; i < 2 * G::kSlabs; ++i) {
      const int row = G::first_row(thread, thread.lane / 4) + G::row_step(i / 2, i % 2);
      const uint32_t mark = ptx::load_shared<1>(RowBytes<G>::marks(stage) + row);
      own |= uint32_t{(mark & packed::kLopsidedRow) != 0} << i;
    }
    return own;
  }

  static void multiply(float* sums, const Fragments& fragments, const Stage<G>& stage, int chunk) {
    constexpr int kWidth = G::kGeometry.widths[0];
#pragma unroll
    for (int token = 0; token < G::kTokens; token += kWidth) {
      ptx::start_mmas<G::kElement, false, kWidth, true>(sums + token / 2, fragments,
                                                        stage.operand(chunk * G::kTokens + token));
    }
    ptx::wait_for_mmas<0>();
    ptx::pin_sums<G::kTokens / 2>(sums);
  }
};

}  // namespace narrowmm
