// Runs of neighbouring values in a row-major FP32, BF16 or FP16 matrix, which may be absent.
#pragma once

#include "cuda/kernels/common/float_access.cuh"
#include "cuda/kernels/layer/params.h"

namespace narrowmm::stages {

using ValueRun = Floats<kValueRun>;

template <Format kFormat>
ValueRun load_run_of(const void* row, int64_t column, int64_t columns) {
  RawFloats<kFormat, kValueRun> raw;
  raw.load(row, column, columns);
  ValueRun run;
#pragma unroll
  for (int i = 0; i < kValueRun; ++i) run[i] = raw[i];
  return run;
}

// Zeros past the last column, and so for an absent matrix.
inline ValueRun load_run(const Matrix& matrix, int64_t batch, int64_t row, int64_t column) {
  if (column >= matrix.columns) return {};
  const char* from = static_cast<const char*>(matrix.data) + batch * matrix.batch_stride_bytes +
                     row * matrix.row_stride_bytes;
  if (matrix.format == Format::kBf16)
    return load_run_of<Format::kBf16>(from, column, matrix.columns);
  if (matrix.format == Format::kFp16)
    return load_run_of<Format::kFp16>(from, column, matrix.columns);
  return load_run_of<Format::kFp32>(from, column, matrix.columns);
}

inline void store_run(const Matrix& matrix, int64_t row, int64_t column, const ValueRun& run) {
  if (column >= matrix.columns) return;
  store_floats(matrix.format, row_address(matrix, 0, row), column, matrix.columns, run);
}

}  // namespace narrowmm::stages
