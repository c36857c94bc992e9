// The exponents and marks of a tile's packed rows, where its main loop needs them to start.
//
// They come with the tile's first stage, as a math warp would wait for DRAM once in each tile:
//
//   [ an exponent for each row | a mark for each row ]
#pragma once

#include "cuda/kernels/gemm/ring.cuh"
#include "cuda/kernels/gemm/schedule/schedule.cuh"
#include "numerics/packed_layout.h"

namespace narrowmm {

template <class G>
struct RowBytes {
  static const uint8_t* stored_exponents(const GemmParams& params, const Matrix& matrix,
                                         int batch) {
    return static_cast<const uint8_t*>(matrix.data) + batch * matrix.batch_stride_bytes +
           params.exponents_offset;
  }

  // For the loading warps.
  static void load(const GemmParams& params, const Work& work, const Stage<G>& stage) {
    static_assert(G::kRows <= 16 * G::kLoaderThreads);
    stage.wait_empty();
    const int first = loader_thread<G>() * 16;
    if (first >= G::kRows) return;
    const Matrix& matrix = params.weights[G::projection_of(first)].matrix;
    const uint8_t* from =
        stored_exponents(params, matrix, work.batch) + (weight_row<G>(params, work, first) & ~15);
    const uint32_t to_marks = packed::panels(matrix.rows) * packed::kPanelRows;
    ptx::copy_async<16>(exponents(stage) + first, from, 16);
    ptx::copy_async<16>(marks(stage) + first, from + to_marks, 16);
  }

  static uint32_t exponents(const Stage<G>& stage) { return stage.side(); }
  static uint32_t marks(const Stage<G>& stage) { return stage.side() + G::kRows; }
};

}  // namespace narrowmm
