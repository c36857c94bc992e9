// Measures the scales that several rows share, ahead of quantize_kernel.
#pragma once

#include "cuda/kernels/quantize/code_chunks.cuh"
#include "cuda/kernels/quantize/live_rows.cuh"

namespace narrowmm::stages {

template <Format kIn>
uint32_t finite_chunk_extent(const Matrix& in, int64_t batch, int64_t row, int64_t column) {
  using In = formats::TraitOf<kIn>;
  const auto chunk = read_chunk<In>(in, batch, row, column);
  uint32_t extent = 0;
#pragma unroll
  for (int i = 0; i < kChunkValues; ++i) {
    extent = at_least(extent, formats::finite_extent(In::decode(chunk[i])));
  }
  return extent;
}

// A global scale's own memory holds the running extent: it is cleared, raised, read by
// quantize_kernel, and at last replaced by the scale.
template <Format kOut, bool kFinish>
__global__ void __launch_bounds__(kRowThreads, 2)
    global_scale_kernel(const __grid_constant__ Matrix out) {
  wait_for_predecessor();
  release_successor();
  if (grid_thread() >= (out.global_scale_stride == 0 ? 1 : out.batches)) return;
  float& scale = out.global_scale[grid_thread() * out.global_scale_stride];
  scale =
      kFinish ? formats::TraitOf<kOut>::measure_global_scale(formats::to_bits(scale)).decode : 0;
}

// Every batch has the same number of blocks.
template <Format kIn>
__global__ void __launch_bounds__(kRowThreads, 2)
    measure_matrix_kernel(const __grid_constant__ MatrixPair params) {
  wait_for_predecessor();
  release_successor();
  const Matrix& in = params.in;
  const int64_t blocks = gridDim.x / in.batches;
  const int64_t batch = blockIdx.x / blocks;
  const int64_t chunks = (in.columns + kChunkValues - 1) / kChunkValues;
  uint32_t extent = 0;
  for (int64_t i = blockIdx.x % blocks * kRowThreads + threadIdx.x; i < in.rows * chunks;
       i += blocks * kRowThreads) {
    extent = at_least(extent,
                      finite_chunk_extent<kIn>(in, batch, i / chunks, i % chunks * kChunkValues));
  }
  extent = max_over_threads(extent, kRowThreads);
  float* scale = params.out.global_scale + batch * params.out.global_scale_stride;
  if (threadIdx.x == 0) atomicMax(reinterpret_cast<uint32_t*>(scale), extent);
}

// One thread block for each scale of a format whose scale blocks span rows.
template <Format kIn, Format kOut>
__global__ void __launch_bounds__(kRowThreads, 2)
    measure_blocks_kernel(const __grid_constant__ MatrixPair params) {
  using F = formats::TraitOf<kOut>;
  constexpr int kRowChunks = F::kGroupSize / kChunkValues;
  wait_for_predecessor();
  release_successor();
  const Matrix& out = params.out;
  const int64_t scale_columns = formats::scale_column_of<F>(out, out.columns - 1) + 1;
  const int64_t scale_rows = formats::scale_row_of<F>(out, out.rows - 1) + 1;
  const int64_t scale_column = blockIdx.x % scale_columns;
  const int64_t scale_row = blockIdx.x / scale_columns % scale_rows;
  const int64_t batch = blockIdx.x / scale_columns / scale_rows;
  uint32_t extent = 0;
  for (int i = threadIdx.x; i < F::kGroupRows * kRowChunks; i += kRowThreads) {
    const int64_t row = scale_row * F::kGroupRows + i / kRowChunks - out.row_phase;
    const int64_t column =
        scale_column * F::kGroupSize + i % kRowChunks * kChunkValues - out.column_phase;
    if (row < 0 || row >= out.rows) continue;
    extent = at_least(extent, finite_chunk_extent<kIn>(params.in, batch, row, column));
  }
  extent = max_over_threads(extent, kRowThreads);
  if (threadIdx.x != 0) return;
  formats::store_code<typename F::Scale>(out.scales,
                                         formats::scale_offset(out, batch, scale_row, scale_column),
                                         F::choose_scale(extent, {}).code);
}

}  // namespace narrowmm::stages
