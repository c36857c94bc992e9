// Turns codes in any format and layout into row-major values: for callers, and as a GEMM's tokens.
#pragma once

#include "cuda/kernels/quantize/code_chunks.cuh"
#include "cuda/kernels/quantize/live_rows.cuh"

namespace narrowmm::stages {

template <class F>
inline constexpr bool kRunsInFp8 = F::kFp8Scaling != formats::Fp8Scaling::kNone;

template <class F>
Floats<kChunkValues> chunk_values(const Matrix& in, const Row& row, int64_t column,
                                  const Chunk<F::kBits>& codes, bool keep_fp32_scales) {
  // A chunk lies under at most two scales; `split` is its first value under the second.
  float scales[2] = {1, 1};
  uint32_t zero_points[2] = {};
  int split = kChunkValues;
  if (F::kHasScales && !(kRunsInFp8<F> && keep_fp32_scales)) {
    const int group = formats::group_size<F>(in);
    if (F::kGroupSize != formats::kWholeRow) {
      split = group - static_cast<int>((column + in.column_phase) & (group - 1));
    }
    scales[0] = F::Scale::decode(formats::read_scale<F>(in, row.batch, row.index, column));
    zero_points[0] = formats::read_zero_point<F>(in, row.batch, row.index, column);
    if (split < kChunkValues && column + split < in.columns) {
      scales[1] =
          F::Scale::decode(formats::read_scale<F>(in, row.batch, row.index, column + split));
      zero_points[1] = formats::read_zero_point<F>(in, row.batch, row.index, column + split);
    }
  }
  const float global = keep_fp32_scales ? 1 : formats::read_global_scale(in, row.batch);
  Floats<kChunkValues> values;
#pragma unroll
  for (int i = 0; i < kChunkValues; ++i) {
    const float value = formats::unscaled<F>(codes[i], i < split ? zero_points[0] : zero_points[1]);
    const float scaled = formats::multiply(value, i < split ? scales[0] : scales[1]);
    values[i] = formats::multiply(scaled, global);
  }
  return values;
}

template <class F>
void dequantize_chunk(const DequantizeParams& params, const Row& row, int64_t column) {
  const Matrix& in = params.in;
  const auto codes = read_any_chunk<F>(in, row.batch, row.index, column);
  char* destination = row_address(params.out, row.batch, row.index);
  if constexpr (F::kBits == 8) {
    if (params.out.format == formats::kE4m3Element) {
      return codes.store_in_row(destination, column, params.out.columns);
    }
  }
  store_floats(params.out.format, destination, column, params.out.columns,
               chunk_values<F>(in, row, column, codes, params.keep_fp32_scales));
}

// `out` is FP32, BF16 or FP16; or kE4m3Element, which takes 8-bit codes as they are.
template <Format kIn>
__global__ void __launch_bounds__(kRowThreads, 2)
    dequantize_kernel(const __grid_constant__ DequantizeParams params) {
  using F = formats::TraitOf<kIn>;
  const Matrix& in = params.in;
  const int64_t chunks = (in.columns + kChunkValues - 1) / kChunkValues;
  const int64_t items = begin_rows(params.order, params.live, in) * chunks;
  for (int64_t item = grid_thread(); item < items; item += grid_threads()) {
    const int64_t candidate = item / chunks;
    const int64_t chunk = item - candidate * chunks;
    const Row row = locate_row(params.live, in, candidate);
    if (!row.live) continue;
    dequantize_chunk<F>(params, row, chunk * kChunkValues);
    if constexpr (kRunsInFp8<F> && F::kHasScales) {
      if (!params.row_scales) continue;
      const int64_t scales = formats::scale_column_of<F>(in, in.columns - 1) + 1;
      for (int64_t i = chunk; i < scales; i += chunks) {
        const int64_t column = at_least<int64_t>(i * F::kGroupSize - in.column_phase, 0);
        params.row_scales[(row.batch * in.rows + row.index) * scales + i] =
            F::Scale::decode(formats::read_scale<F>(in, row.batch, row.index, column));
      }
    }
  }
  end_rows(params.order);
}

}  // namespace narrowmm::stages
