// The weighted sum of each token's expert outputs. A warp takes one segment of a token's columns.
#pragma once

#include "cuda/kernels/common/collectives.cuh"
#include "cuda/kernels/common/float_access.cuh"
#include "cuda/kernels/ptx/dependent_launch.cuh"
#include "cuda/kernels/ptx/memory.cuh"
#include "cuda/kernels/sum/finalize_params.h"

namespace narrowmm::stages {

struct WeightedRow {
  int32_t row = -1;  // to skip
  float weight = 1;

  // From L2: before the kernel's wait, the SM's own cache may still hold an earlier call's slots.
  static WeightedRow load(const FinalizeParams& params, int64_t token, int slot) {
    WeightedRow own;
    if (slot >= params.slots_per_token) return own;
    const int64_t at = token * params.slots_per_token + slot;
    const Vector& given = params.weights;
    own.row = __ldcg(params.slot_to_row + at);
    if (given.data) {
      own.weight = widen(given.format, float_bytes(given.format) == 4
                                           ? __ldcg(static_cast<const uint32_t*>(given.data) + at)
                                           : __ldcg(static_cast<const uint16_t*>(given.data) + at));
    }
    if (own.row >= params.rows.rows) own.row = -1;
    return own;
  }
};

// A lane sums kRuns runs of columns, and has eight runs of as many rows as that takes in flight.
// kVectors: the rows are aligned to 16 bytes, and each run lies inside them.
template <Format kRows, bool kVectors, int kRuns>
class SegmentSums {
 public:
  SegmentSums(const FinalizeParams& params, int segment)
      : params_(params),
        first_column_(segment * kRuns * kFinalizeWarpColumns + lane_index() * kFinalizeColumns) {}

  // Adds the lanes' rows in order; or zeros, unless `live`.
  void add(WeightedRow own, bool live) {
#pragma unroll 1
    for (unsigned left = __ballot_sync(kAllLanes, own.row >= 0); left != 0;) {
      RawFloats<kRows, kFinalizeColumns> values[kRowsAtOnce][kRuns] = {};
      float weights[kRowsAtOnce];
#pragma unroll
      for (int i = 0; i < kRowsAtOnce; ++i, left &= left - 1) {
        const int holder = __ffs(left) - 1;
        const int64_t row = __shfl_sync(kAllLanes, own.row, holder);
        const float weight = __shfl_sync(kAllLanes, own.weight, holder);
        weights[i] = left != 0 ? weight : -0.0F;  // adding -0 changes no sum
        load(values[i], row, live && left != 0);
      }
#pragma unroll
      for (int i = 0; i < kRowsAtOnce * kRuns * kFinalizeColumns; ++i) {
        const int row = i / kFinalizeColumns / kRuns;
        const int run = i / kFinalizeColumns % kRuns;
        float& sum = sums_[run][i % kFinalizeColumns];
        sum = fmaf(weights[row], values[row][run][i % kFinalizeColumns], sum);
      }
    }
  }

  // Drops what add() has read from L2, which then need not write it to DRAM.
  void discard(WeightedRow own) {
    constexpr int kLineColumns = kCacheLineBytes / float_bytes(kRows);
#pragma unroll
    for (Floats<kFinalizeColumns>& run : sums_) asm volatile("" : "+f"(run[0])::"memory");
    __syncwarp();  // with that, every lane's loads have arrived
    const int first = first_column_ + lane_index() * (kLineColumns - kFinalizeColumns);
    const bool has_line = lane_index() * kLineColumns < kRuns * kFinalizeWarpColumns &&
                          first + kLineColumns <= params_.out.columns;
    const char* line = static_cast<const char*>(params_.rows.data) + first * float_bytes(kRows);
#pragma unroll 1
    for (unsigned left = __ballot_sync(kAllLanes, own.row >= 0); left != 0; left &= left - 1) {
      const int64_t row = __shfl_sync(kAllLanes, own.row, __ffs(left) - 1);
      if (has_line) ptx::discard_line(line + row * params_.rows.row_stride_bytes);
    }
  }

  void store(int64_t token) const {
    const Matrix& out = params_.out;
    char* row = static_cast<char*>(out.data) + token * out.row_stride_bytes;
#pragma unroll
    for (int run = 0; run < kRuns; ++run) {
      if (column(run) < out.columns)
        store_floats(out.format, row, column(run), out.columns, sums_[run]);
    }
  }

 private:
  static constexpr int kRowsAtOnce = 8 / kRuns;

  int column(int run) const { return first_column_ + run * kFinalizeWarpColumns; }

  void load(RawFloats<kRows, kFinalizeColumns> (&runs)[kRuns], int64_t row, bool wanted) const {
    const Matrix& rows = params_.rows;
    const char* from = static_cast<const char*>(rows.data) + row * rows.row_stride_bytes;
#pragma unroll
    for (int run = 0; run < kRuns; ++run) {
      if (!wanted || column(run) >= static_cast<int>(params_.out.columns)) continue;
      if constexpr (kVectors) {
        load_words<true>(runs[run].words, from + column(run) * float_bytes(kRows));
      } else {
        runs[run].load(from, column(run), rows.columns);
      }
    }
  }

  const FinalizeParams& params_;
  int first_column_;
  Floats<kFinalizeColumns> sums_[kRuns] = {};
};

template <Format kRows, bool kVectors, int kRuns>
__global__ void __launch_bounds__(kFinalizeThreads, kVectors&& kRows != Format::kFp32 ? 5 : 3)
    finalize_kernel(const __grid_constant__ FinalizeParams params) {
  const int64_t warp = __shfl_sync(kAllLanes, grid_thread() / kWarpLanes, 0);
  const int64_t token = warp / params.segments;
  if (!params.slots_ready) wait_for_predecessor();
  release_successor();
  if (token >= params.out.rows) return;

    // A block that has time to spare first runs without data, to fill the instruction cache.
#pragma unroll 1
  for (bool live = !params.starts_early;; live = true) {
    SegmentSums<kRows, kVectors, kRuns> sums(params, warp - token * params.segments);
#pragma unroll 1
    for (int first = 0; first < params.slots_per_token; first += kWarpLanes) {
      const WeightedRow own = WeightedRow::load(params, token, first + lane_index());
      if (live) wait_for_predecessor();
      sums.add(own, live);
      if (kVectors && live && params.discards_rows) sums.discard(own);
    }
    if (live) return sums.store(token);
  }
}

}  // namespace narrowmm::stages
