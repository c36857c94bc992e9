// The weighted sum of each token's expert outputs.
#pragma once

#include "cuda/kernels/collectives.cuh"
#include "cuda/kernels/dependent_launch.cuh"
#include "cuda/kernels/finalize_params.h"
#include "cuda/kernels/float_access.cuh"

namespace narrowmm::stages {

// Up to kCount slots of one token, whose rows are all in flight at once.
struct SlotBatch {
  static constexpr int kCount = 8;
  int32_t rows[kCount];  // negative to skip
  float weights[kCount];

  void load(const FinalizeParams& params, int64_t token, int first) {
    const int64_t slot = token * params.slots_per_token + first;
    const int count = token < params.out.rows ? params.slots_per_token - first : 0;
    const Vector& given = params.weights;
#pragma unroll
    for (int i = 0; i < kCount; ++i) rows[i] = i < count ? params.slot_to_row[slot + i] : -1;
    if (given.data && given.format == Format::kFp32) {
#pragma unroll
      for (int i = 0; i < kCount; ++i) {
        weights[i] = i < count ? static_cast<const float*>(given.data)[slot + i] : 1.0f;
      }
    } else {
#pragma unroll
      for (int i = 0; i < kCount; ++i) {
        weights[i] = i < count ? formats::read_vector(given, 0, slot + i, 1.0f) : 1.0f;
      }
    }
#pragma unroll
    for (int i = 0; i < kCount; ++i) rows[i] = rows[i] < params.rows.rows ? rows[i] : -1;
  }

  template <Format kRows, bool kVectors>
  void add_to(float (&sums)[kFinalizeColumns], const Matrix& source, int64_t column) const {
    RawFloats<kRows, kFinalizeColumns> values[kCount];
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      if (rows[i] < 0) continue;
      const char* row = static_cast<const char*>(source.data) + rows[i] * source.row_stride_bytes;
      if constexpr (kVectors) {
        load_words<true>(values[i].words, row + column * float_bytes(kRows));
      } else {
        values[i].load(row, column, source.columns);
      }
    }
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      if (rows[i] < 0) continue;
#pragma unroll
      for (int j = 0; j < kFinalizeColumns; ++j) sums[j] = fmaf(weights[i], values[i][j], sums[j]);
    }
  }
};

// kVectors: the rows are aligned to 16 bytes, and each thread's columns lie inside them.
template <Format kRows, bool kVectors>
__global__ void __launch_bounds__(kFinalizeThreads)
    finalize_kernel(const __grid_constant__ FinalizeParams params) {
  const int64_t token = grid_thread() / params.threads_per_token;
  const int64_t column = (grid_thread() - token * params.threads_per_token) * kFinalizeColumns;

  if (!params.slots_ready) wait_for_predecessor();
  SlotBatch slots;
  slots.load(params, token, 0);
  if (params.slots_ready) wait_for_predecessor();
  release_successor();
  if (token >= params.out.rows) return;

  float sums[kFinalizeColumns] = {};
  for (int done = SlotBatch::kCount;; done += SlotBatch::kCount) {
    slots.add_to<kRows, kVectors>(sums, params.rows, column);
    if (done >= params.slots_per_token) break;
    slots.load(params, token, done);
  }
  store_floats(params.out.format, row_address(params.out, 0, token), column, params.out.columns,
               sums);
}

}  // namespace narrowmm::stages
