// Zeroes a 16-bit matrix of whole, aligned runs of 16 bytes, for a GEMM to add to.
#pragma once

#include "cuda/kernels/quantize/live_rows.cuh"
#include "cuda/kernels/sum/finalize_params.h"

namespace narrowmm::stages {

// A warp takes a row at a time.
template <int kRunColumns>
__global__ void __launch_bounds__(kRowThreads)
    clear_kernel(const __grid_constant__ ClearParams params) {
  const Matrix& out = params.out;
  release_successor();
  if (params.order != LaunchOrder::kWaitLast) wait_for_predecessor();
  for (int64_t row = grid_thread() / kWarpLanes; row < out.rows;
       row += grid_threads() / kWarpLanes) {
    auto* runs =
        reinterpret_cast<uint4*>(static_cast<char*>(out.data) + row * out.row_stride_bytes);
    for (int run = lane_index(); run < out.columns / kRunColumns; run += kWarpLanes) {
      runs[run] = {0, 0, 0, 0};
    }
  }
  end_rows(params.order);
}

}  // namespace narrowmm::stages
