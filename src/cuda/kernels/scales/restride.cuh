// Copies FP32 scales into the strides that another library wants. They are few, and in L2.
#pragma once

#include "cuda/kernels/ptx/dependent_launch.cuh"
#include "cuda/kernels/scales/restride_params.h"

namespace narrowmm::stages {

__global__ void __launch_bounds__(kRestrideThreads)
    restride_kernel(const __grid_constant__ RestrideParams params) {
  const int64_t at = int64_t{blockIdx.x} * kRestrideThreads + threadIdx.x;
  const int64_t line = at / params.to_line_stride;
  const int64_t item = at - line * params.to_line_stride;
  wait_for_predecessor();
  if (line >= params.lines) return;
  const float* from = params.from + line * params.line_stride + item * params.item_stride;
  params.to[at] = item < params.items ? *from : 1;
}

}  // namespace narrowmm::stages
