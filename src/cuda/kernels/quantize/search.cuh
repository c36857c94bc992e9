// Runs numerics/scale_search.h on a quantised matrix, with a thread for each scale.
#pragma once

#include "cuda/kernels/ptx/dependent_launch.cuh"
#include "cuda/kernels/quantize/code_chunks.cuh"
#include "numerics/scale_search.h"

namespace narrowmm::stages {

template <Format kIn, Format kOut>
__global__ void __launch_bounds__(kRowThreads, 2)
    search_kernel(const __grid_constant__ MatrixPair params) {
  using F = formats::TraitOf<kOut>;
  wait_for_predecessor();
  release_successor();
  const Matrix& out = params.out;
  const int64_t blocks = formats::scale_column_of<F>(out, out.columns - 1) + 1;
  for (int64_t i = grid_thread(); i < out.batches * out.rows * blocks; i += grid_threads()) {
    const int64_t row = i / blocks;
    formats::BlockSearch<F, formats::TraitOf<kIn>>(params.in, out, row / out.rows, row % out.rows,
                                                   i % blocks)
        .run();
  }
}

}  // namespace narrowmm::stages
