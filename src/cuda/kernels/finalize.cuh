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
  const char* rows[kCount];  // null to skip
  float weights[kCount];

  void load(const FinalizeParams& params, int64_t token, int first) {
    const int64_t slot = token * params.slots_per_token + first;
    const int count = token < params.out.rows ? params.slots_per_token - first : 0;
    const int32_t* given_rows = params.slot_to_row + slot;
    const Vector& given = params.weights;
    int32_t indices[kCount];
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      indices[i] = i < count ? given_rows[i] : -1;
      weights[i] = 1;
    }
    if (given.data && given.format == Format::kFp32) {
      const float* values = static_cast<const float*>(given.data) + slot;
#pragma unroll
      for (int i = 0; i < kCount; ++i) weights[i] = i < count ? values[i] : 0;
    } else if (given.data) {
      const uint16_t* values = static_cast<const uint16_t*>(given.data) + slot;
#pragma unroll
      for (int i = 0; i < kCount; ++i) weights[i] = widen(given.format, i < count ? values[i] : 0);
    }
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      const char* row =
          static_cast<const char*>(params.rows.data) + indices[i] * params.rows.row_stride_bytes;
      rows[i] = indices[i] >= 0 && indices[i] < params.rows.rows ? row : nullptr;
      if (!rows[i]) weights[i] = 0;
    }
  }

  // A token with few local rows has too few loads in flight to keep DRAM busy, so it asks for its
  // later columns too.
  void prefetch_if_sparse(int64_t first_byte, int64_t step_bytes, int64_t end_byte) const {
    int present = 0;
#pragma unroll
    for (const char* row : rows) present += row != nullptr;
    if (present > 2) return;
#pragma unroll 1
    for (int64_t byte = first_byte; byte < end_byte; byte += step_bytes) {
#pragma unroll
      for (const char* row : rows) {
        if (row) prefetch_to_l2(row + byte);
      }
    }
  }

  // Adds zeros unless `live`.
  template <Format kRows, bool kVectors>
  void add_to(Floats<kFinalizeColumns>& sums, const FinalizeParams& params, int64_t column,
              bool live) const {
    RawFloats<kRows, kFinalizeColumns> values[kCount] = {};
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      if (!rows[i] || !live) continue;
      if constexpr (kVectors) {
        load_words<true>(values[i].words, rows[i] + column * float_bytes(kRows));
      } else {
        values[i].load(rows[i], column, params.rows.columns);
      }
    }
    const auto add = [&](int i) {
#pragma unroll
      for (int j = 0; j < kFinalizeColumns; ++j) sums[j] = fmaf(weights[i], values[i][j], sums[j]);
    };
    // A warp with an SM nearly to itself adds an absent row's zeros sooner than it branches.
    if (params.starts_early) {
#pragma unroll
      for (int i = 0; i < kCount; ++i) add(i);
    } else {
#pragma unroll
      for (int i = 0; i < kCount; ++i) {
        if (rows[i]) add(i);
      }
    }
  }
};

// kVectors: the rows are aligned to 16 bytes, and each thread's columns lie inside them.
template <Format kRows, bool kVectors>
__global__ void __launch_bounds__(kFinalizeThreads, kVectors&& kRows != Format::kFp32 ? 5 : 3)
    finalize_kernel(const __grid_constant__ FinalizeParams params) {
  const int64_t token = grid_thread() / params.threads_per_token;
  const int thread = static_cast<int>(grid_thread() - token * params.threads_per_token);
  char* out = static_cast<char*>(params.out.data) + token * params.out.row_stride_bytes;

  if (!params.slots_ready) wait_for_predecessor();
  release_successor();
  SlotBatch slots;
  slots.load(params, token, 0);
  if (token >= params.out.rows) return;

  // A block that has time to spare first takes a step without data, to fill the instruction cache.
  const int64_t begin = int64_t{thread} * kFinalizeColumns;
  const int64_t step = int64_t{params.threads_per_token} * kFinalizeColumns;
#pragma unroll 1
  for (int64_t column = params.starts_early ? begin - step : begin; column < params.out.columns;
       column += step) {
    if (column == begin) {
      wait_for_predecessor();
      constexpr int kBytes = float_bytes(kRows);
      if (step < params.out.columns)
        slots.prefetch_if_sparse((begin + step) * kBytes, step * kBytes,
                                 params.out.columns * kBytes);
    }
    Floats<kFinalizeColumns> sums{};
    int first = 0;
#pragma unroll 1
    do {
      slots.add_to<kRows, kVectors>(sums, params, column, column >= 0);
      if (params.slots_per_token <= SlotBatch::kCount) break;
      // After the last batch comes the first again, for the next columns.
      first = first + SlotBatch::kCount < params.slots_per_token ? first + SlotBatch::kCount : 0;
      slots.load(params, token, first);
    } while (first != 0);
    if (column >= 0) store_floats(params.out.format, out, column, params.out.columns, sums);
  }
}

}  // namespace narrowmm::stages
