// A router's logits in FP32 arithmetic, for types that the tensor cores do not take together.
//
// A warp takes kTokens x kExperts logits. Lane l sums, in order, columns 4l to 4l + 3 of every 128,
// and a butterfly adds the lanes. That order is the same for every tile and alignment, so a token's
// bits do not depend on its batch.
#pragma once

#include "cuda/kernels/common/collectives.cuh"
#include "cuda/kernels/common/float_access.cuh"
#include "cuda/kernels/layer/params.h"
#include "cuda/kernels/ptx/dependent_launch.cuh"

namespace narrowmm::stages {

// kCount rows from `first` on. Those past the last repeat it.
template <Format kFormat, int kCount>
class RouterRows {
 public:
  RouterRows(const Matrix& matrix, int64_t first) {
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      rows_[i] = static_cast<const char*>(matrix.data) +
                 at_most(first + i, matrix.rows - 1) * matrix.row_stride_bytes;
    }
  }

  RawFloats<kFormat, kRouterLaneColumns> run(int row, int column) const {
    const char* address = rows_[row] + column * float_bytes(kFormat);
    if constexpr (float_bytes(kFormat) == 4) {
      const uint4 words = *reinterpret_cast<const uint4*>(address);
      return {{words.x, words.y, words.z, words.w}};
    } else {
      const uint2 words = *reinterpret_cast<const uint2*>(address);
      return {{words.x, words.y}};
    }
  }

  float value(int row, int column) const {
    return widen(kFormat, load_bits(kFormat, rows_[row], column));
  }

  void prefetch(int columns) const {
    constexpr int kFetchBytes = 64;
#pragma unroll 1
    for (int at = lane_index() * kFetchBytes; at < columns * float_bytes(kFormat);
         at += kWarpLanes * kFetchBytes) {
#pragma unroll
      for (const char* row : rows_) prefetch_to_l2(row + at);
    }
  }

 private:
  const char* rows_[kCount];
};

template <Format kX, Format kWeights, int kTokens, int kExperts>
struct RouterTile {
  RouterRows<kX, kTokens> x;
  RouterRows<kWeights, kExperts> weights;
  float sums[kTokens][kExperts] = {};

  // The loads of all kSteps steps start before the first sum.
  template <int kSteps>
  void add_steps(int column) {
    RawFloats<kX, kRouterLaneColumns> tokens[kSteps][kTokens];
    RawFloats<kWeights, kRouterLaneColumns> experts[kSteps][kExperts];
#pragma unroll
    for (int step = 0; step < kSteps; ++step) {
      const int at = column + step * kRouterStepColumns;
#pragma unroll
      for (int e = 0; e < kExperts; ++e) experts[step][e] = weights.run(e, at);
#pragma unroll
      for (int t = 0; t < kTokens; ++t) tokens[step][t] = x.run(t, at);
    }
#pragma unroll
    for (int i = 0; i < kSteps * kRouterLaneColumns; ++i) {
      const int step = i / kRouterLaneColumns;
      add([&](int t) { return tokens[step][t][i % kRouterLaneColumns]; },
          [&](int e) { return experts[step][e][i % kRouterLaneColumns]; });
    }
  }

  void add_column(int column) {
    add([&](int t) { return x.value(t, column); }, [&](int e) { return weights.value(e, column); });
  }

  template <class Token, class Expert>
  void add(Token token, Expert expert) {
#pragma unroll
    for (int i = 0; i < kTokens * kExperts; ++i) {
      float& sum = sums[i / kExperts][i % kExperts];
      sum = fmaf(token(i / kExperts), expert(i % kExperts), sum);
    }
  }

  void store(const RouterParams& params, int64_t first_token, int first_expert) const {
#pragma unroll
    for (int t = 0; t < kTokens; ++t) {
      float own = 0;
#pragma unroll
      for (int e = 0; e < kExperts; ++e) {
        float sum = sums[t][e];
#pragma unroll
        for (int distance = 1; distance < kWarpLanes; distance *= 2) {
          sum += __shfl_xor_sync(kAllLanes, sum, distance);
        }
        if (lane_index() == e) own = sum;
      }
      const Matrix& logits = params.logits;
      const int expert = first_expert + lane_index();
      if (lane_index() < kExperts && expert < logits.columns && first_token + t < logits.rows) {
        char* row = static_cast<char*>(logits.data) + (first_token + t) * logits.row_stride_bytes;
        store_float(logits.format, row, expert,
                    own + formats::read_vector(params.bias, 0, expert, 0));
      }
    }
  }
};

template <Format kX, Format kWeights, int kTokens, int kExperts>
__global__ void __launch_bounds__(kRowThreads, 1)
    router_kernel(const __grid_constant__ RouterParams params) {
  constexpr int kSteps = kExperts == 1 ? 8 : 16 / kExperts;  // as many as registers hold
  const int warp = __shfl_sync(kAllLanes, warp_index(), 0);
  const int64_t token_block = blockIdx.x / params.expert_blocks;
  const int64_t first_token =
      (token_block * (block_warps() / kRouterExpertWarps) + warp / kRouterExpertWarps) * kTokens;
  const int first_expert =
      (blockIdx.x % params.expert_blocks * kRouterExpertWarps + warp % kRouterExpertWarps) *
      kExperts;
  const int columns = static_cast<int>(params.x.columns);
  RouterTile<kX, kWeights, kTokens, kExperts> tile{{params.x, first_token},
                                                   {params.weights, first_expert}};
  if (first_token == 0) tile.weights.prefetch(columns);
  wait_for_predecessor();
  release_successor();
  if (first_token >= params.x.rows || first_expert >= params.weights.rows) return;

  int column = lane_index() * kRouterLaneColumns;
  int steps = params.vector_steps;
#pragma unroll 1
  for (; steps >= kSteps; steps -= kSteps, column += kSteps * kRouterStepColumns) {
    tile.template add_steps<kSteps>(column);
  }
#pragma unroll 1
  for (; steps > 0; --steps, column += kRouterStepColumns) tile.template add_steps<1>(column);
#pragma unroll 1
  for (; column < columns; column += kRouterStepColumns) {
#pragma unroll 1
    for (int i = column; i < at_most(column + kRouterLaneColumns, columns); ++i) tile.add_column(i);
  }
  tile.store(params, first_token, first_expert);
}

}  // namespace narrowmm::stages
