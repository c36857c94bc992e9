// The router's GEMM for a token or two, as a short kernel before the decode kernels.
//
// Every block of those needs every logit, and to compute them all for itself it would read
// megabytes. Here a block takes a few experts' rows, which it fetches while the previous kernel
// still runs, so that the step costs little more than one trip to L2.
#pragma once

#include "cuda/kernels/common/collectives.cuh"
#include "cuda/kernels/common/float_access.cuh"
#include "cuda/kernels/decode/params.h"
#include "cuda/kernels/ptx/dependent_launch.cuh"

namespace narrowmm::stages::decode {

inline constexpr int kLogitLaneColumns = 8;

// This lane's part of a product: 8 columns in every `stride`.
template <Format kTokens, Format kWeights>
float lane_product(const char* token, const char* row, int first, int stride, int columns) {
  constexpr int kAtOnce = kWeights == Format::kFp32 ? 2 : 4;
  float sum = 0;
#pragma unroll 1
  for (; first < columns; first += kAtOnce * stride) {
    RawFloats<kTokens, kLogitLaneColumns> values[kAtOnce] = {};
    RawFloats<kWeights, kLogitLaneColumns> weights[kAtOnce] = {};
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i) {
      const int column = first + i * stride;
      if (column >= columns) continue;
      load_words<false>(values[i].words, token + column * float_bytes(kTokens));
      load_words<false>(weights[i].words, row + column * float_bytes(kWeights));
    }
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i) {
      float part = 0;
#pragma unroll
      for (int j = 0; j < kLogitLaneColumns; ++j) part += values[i][j] * weights[i][j];
      sum += part;
    }
  }
  return sum;
}

template <Format kTokens, Format kWeights>
__global__ void __launch_bounds__(kRouterWarps* kWarpLanes, 2)
    logits_kernel(const __grid_constant__ LogitsParams params) {
  __shared__ float parts[kMostTokens][kRouterWarps];
  // Early, unlike other first kernels: the next one reads nothing before its own wait.
  release_successor();
  const int experts = params.weights.rows;
  const int columns = params.weights.columns;
  const int part = warp_index() % params.row_warps;
  const int expert = warp_index() / params.row_warps * gridDim.x + blockIdx.x;
  const int first = (part * kWarpLanes + lane_index()) * kLogitLaneColumns;
  const int stride = params.row_warps * kWarpLanes * kLogitLaneColumns;
  const bool active = expert < experts;
  const char* row =
      static_cast<const char*>(params.weights.data) + expert * params.weights.row_stride_bytes;
  const char* x = static_cast<const char*>(params.x.data);
#pragma unroll 1
  for (int column = first; active && column < columns; column += stride) {
    prefetch_to_l2(row + column * float_bytes(kWeights));
    if (expert == 0) prefetch_to_l2(x + column * float_bytes(kTokens));
  }
  wait_for_predecessor();

  const float bias = active ? formats::read_vector(params.bias, 0, expert, 0) : 0;
#pragma unroll 1
  for (int token = 0; active && token < params.x.rows; ++token) {
    float sum = lane_product<kTokens, kWeights>(x + token * params.x.row_stride_bytes, row, first,
                                                stride, columns);
#pragma unroll
    for (int distance = 1; distance < kWarpLanes; distance *= 2) {
      sum += __shfl_xor_sync(kAllLanes, sum, distance);
    }
    if (lane_index() == 0) parts[token][warp_index()] = sum;
  }
  __syncthreads();
  if (active && part == 0 && lane_index() < params.x.rows) {
    float sum = 0;
#pragma unroll 4
    for (int i = 0; i < params.row_warps; ++i) sum += parts[lane_index()][warp_index() + i];
    char* out = static_cast<char*>(params.logits.data);
    store_float(params.logits.format, out + lane_index() * params.logits.row_stride_bytes, expert,
                sum + bias);
  }
}

}  // namespace narrowmm::stages::decode
