// Rounds FP32 rows to FP16, each divided by a power of two that keeps it in range.
#pragma once

#include "cuda/kernels/common/float_access.cuh"
#include "cuda/kernels/layer/params.h"
#include "cuda/kernels/quantize/live_rows.cuh"
#include "numerics/between_stages.h"

namespace narrowmm::stages {

// A block takes a row at a time, and reads it a second time from its cache.
template <int kRun>
__global__ void __launch_bounds__(kRowThreads, 2)
    narrow_kernel(const __grid_constant__ NarrowParams params) {
  const int64_t candidates = begin_rows(params.order, params.live, params.in);
  const int64_t columns = params.in.columns;
  for (int64_t candidate = blockIdx.x; candidate < candidates; candidate += gridDim.x) {
    Row row = locate_row<false>(params.live, params.in, candidate);
    if (params.slot_to_row) row.index = params.slot_to_row[candidate];
    if (!row.live || row.index < 0) continue;
    const char* from = row_address(params.in, row.batch, row.index);

    RawFloats<Format::kFp32, kRun> raw;
    uint32_t extent = 0;
    for (int64_t column = threadIdx.x * kRun; column < columns; column += blockDim.x * kRun) {
      raw.load(from, column, columns);
#pragma unroll
      for (int i = 0; i < kRun; ++i) extent = at_least(extent, formats::finite_extent(raw[i]));
    }
    extent = max_over_block(extent);
    const auto scale = params.slot_to_row ? formats::RowScale::if_needed(extent)
                                          : formats::RowScale::filling(extent);
    if (threadIdx.x == 0) {
      params.scales[candidate] = scale.decode * (params.slot_to_row ? params.scales[candidate] : 1);
    }

    char* to = row_address(params.out, row.batch, row.index);
    for (int64_t column = threadIdx.x * kRun; column < columns; column += blockDim.x * kRun) {
      raw.load(from, column, columns);
      Floats<kRun> values;
#pragma unroll
      for (int i = 0; i < kRun; ++i) values[i] = raw[i] * scale.encode;
      store_floats(Format::kFp16, to, column, columns, values);
    }
  }
  end_rows(params.order);
}

}  // namespace narrowmm::stages
