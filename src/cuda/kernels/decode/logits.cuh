// The router's GEMM for a few tokens.
//
// Every block of the decode kernels needs every logit, and to compute them all for itself it would
// read megabytes. Here a block takes a few experts' rows, which it fetches while the previous
// kernel still runs, so that the step costs little more than one trip to L2.
#pragma once

#include "cuda/kernels/common/collectives.cuh"
#include "cuda/kernels/common/float_access.cuh"
#include "cuda/kernels/decode/params.h"
#include "cuda/kernels/ptx/dependent_launch.cuh"

namespace narrowmm::stages::decode {

// This lane's part of the products with some tokens, from `token` on: 8 columns in every `stride`.
template <Format kTokens, Format kWeights, int kCount>
void add_products(float (&sums)[kCount], const Matrix& x, int token, const char* row, int first,
                  int stride) {
  constexpr int kAtOnce = kCount > 1 ? 1 : kWeights == Format::kFp32 ? 2 : 4;
  const int columns = x.columns;
  const char* tokens = static_cast<const char*>(x.data) + token * x.row_stride_bytes;
#pragma unroll 1
  for (; first < columns; first += kAtOnce * stride) {
    RawFloats<kTokens, kLogitLaneColumns> values[kAtOnce][kCount] = {};
    RawFloats<kWeights, kLogitLaneColumns> weights[kAtOnce] = {};
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i) {
      const int column = first + i * stride;
      if (column >= columns) continue;
      load_words<false>(weights[i].words, row + column * float_bytes(kWeights));
#pragma unroll
      for (int t = 0; t < kCount; ++t) {
        if (t > 0 && token + t >= x.rows) break;
        load_words<false>(values[i][t].words,
                          tokens + t * x.row_stride_bytes + column * float_bytes(kTokens));
      }
    }
#pragma unroll
    for (int i = 0; i < kAtOnce * kCount; ++i) {
      float part = 0;
#pragma unroll
      for (int j = 0; j < kLogitLaneColumns; ++j) {
        part += values[i / kCount][i % kCount][j] * weights[i / kCount][j];
      }
      sums[i % kCount] += part;
    }
  }
}

// With more registers a block would not fit beside one of the previous layer's second kernel. Two
// would then share an SM, and so would two of the next kernel.
template <Format kTokens, Format kWeights, int kTokensAtOnce>
__global__ void __maxnreg__(48) logits_kernel(const __grid_constant__ LogitsParams params) {
  __shared__ float parts[kMostTokens][kRouterWarps];
  if (params.releases_first) release_successor();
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
    if (expert < params.x.rows)
      prefetch_to_l2(x + expert * params.x.row_stride_bytes + column * float_bytes(kTokens));
  }
  wait_for_predecessor();
  release_successor();

  const float bias = active ? formats::read_vector(params.bias, 0, expert, 0) : 0;
#pragma unroll 1
  for (int token = 0; active && token < params.x.rows; token += kTokensAtOnce) {
    float sums[kTokensAtOnce] = {};
    add_products<kTokens, kWeights>(sums, params.x, token, row, first, stride);
#pragma unroll
    for (int t = 0; t < kTokensAtOnce; ++t) {
#pragma unroll
      for (int distance = 1; distance < kWarpLanes; distance *= 2) {
        sums[t] += __shfl_xor_sync(kAllLanes, sums[t], distance);
      }
      if (lane_index() == 0) parts[token + t][warp_index()] = sums[t];
    }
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
