// Expands weights of any format and layout to BF16, and stores their columns as rows.
//
// Four threads share two neighbouring rows of a chunk. For each of its 16 columns, a thread puts
// the two rows' values into one word of shared memory, from which whole runs are then stored.
#pragma once

#include "cuda/kernels/backward/params.h"
#include "cuda/kernels/quantize/dequantize.cuh"

namespace narrowmm::stages {

// Any layout: a thread takes neighbouring columns.
template <class F>
struct ChunkReader {
  static int column_of(int lane, int i) { return lane * kChunkValues + i; }

  static Floats<kChunkValues> read(const Matrix& in, int batch, int row, int chunk, int lane) {
    const int64_t column = int64_t{chunk} * packed::kChunkColumns + column_of(lane, 0);
    if (column >= in.columns) return {};
    const auto codes = read_any_chunk<F>(in, batch, row, column);
    return chunk_values<F>(in, {.batch = batch, .index = row}, column, codes, false);
  }
};

// Layout::kPacked16, with the GEMM's own decoder: a thread takes what it would in an MMA.
template <class F>
struct PackedReader {
  static int column_of(int lane, int i) { return packed::column_of_weight16(lane, i); }

  static Floats<kChunkValues> read(const Matrix& in, int batch, int row, int chunk, int lane) {
    using Source = formats::PackedRow<F>;
    const Source source(in, batch, formats::stored_row(in.row_map, row));
    const uint2 words = *reinterpret_cast<const uint2*>(source.word(int64_t{chunk} * 2, lane));
    const void* stored = source.scale(int64_t{chunk} * Source::kScalesPerChunk);
    formats::ChunkScales scales;
    scales.low = Source::kScaleBytes == 2 ? *static_cast<const uint16_t*>(stored)
                                          : *static_cast<const uint32_t*>(stored);
    if constexpr (Source::kScaleBytes == 8) scales.high = static_cast<const uint32_t*>(stored)[1];
    if constexpr (F::kHasZeroPoints) scales.zero_points = *source.zero_points(chunk);
    const uint32_t exponent = *source.exponent;
    const float factor =
        F::template row_factor<Format::kBf16>(exponent) * formats::read_global_scale(in, batch);

    uint32_t pairs[kChunkValues / 2];
    F::template decode_chunk<Format::kBf16>(words, scales, exponent, pairs);
    Floats<kChunkValues> values;
#pragma unroll
    for (int i = 0; i < kChunkValues; ++i) {
      values[i] = formats::Pair<Format::kBf16>::half(pairs[i / 2], i % 2) * factor;
    }
    return values;
  }
};

template <class Reader>
void transpose_tile(const TransposeParams& params) {
  constexpr int kRuns = kTransposedRows / kGradientRun;
  static_assert(kRowThreads == kTransposedRows / 2 * 4);
  // The spare run spreads the columns of a warp's lanes over the banks.
  __shared__ uint4 tile[packed::kChunkColumns][kRuns + 1];

  const Matrix& in = params.step.in;
  const Matrix& out = params.step.out;
  const int first_row = blockIdx.x % params.row_tiles * kTransposedRows;
  const int chunk = params.first_chunk + blockIdx.x / params.row_tiles % params.chunks;
  const int out_batch = blockIdx.x / params.row_tiles / params.chunks;
  const int batch = params.step.first_batch + out_batch;
  if (params.step.counts != nullptr && params.step.counts[batch] == 0) return;

  const int lane = threadIdx.x % 4;
  const int pair = threadIdx.x / 4;
  Floats<kChunkValues> values[2];
  float scales[2];
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    // Past the last row that one is read again, and not stored.
    const int row = at_most(first_row + 2 * pair + half, static_cast<int>(out.columns) - 1);
    values[half] = Reader::read(in, batch, row, chunk, lane);
    scales[half] = formats::read_vector(params.step.channel_scale, batch,
                                        formats::stored_row(in.row_map, row), 1);
  }
#pragma unroll
  for (int i = 0; i < kChunkValues; ++i) {
    reinterpret_cast<uint32_t*>(tile[Reader::column_of(lane, i)])[pair] =
        round_to_bf16_pair(values[0][i] * scales[0], values[1][i] * scales[1]);
  }
  __syncthreads();

  const int run = threadIdx.x % kRuns;
  const int out_column = first_row + run * kGradientRun;
  const int first_out_row =
      chunk * packed::kChunkColumns - params.leading_columns - params.step.first_column;
  char* const first = static_cast<char*>(out.data) + out_batch * out.batch_stride_bytes +
                      int64_t{out_column} * sizeof(uint16_t);
#pragma unroll
  for (int pass = 0; pass < packed::kChunkColumns; pass += kRowThreads / kRuns) {
    const int line = pass + threadIdx.x / kRuns;
    if (first_out_row + line < 0 || first_out_row + line >= out.rows) continue;
    char* const to = first + (first_out_row + line) * out.row_stride_bytes;
    if (out_column + kGradientRun <= out.columns && is_aligned(to, sizeof(uint4))) {
      *reinterpret_cast<uint4*>(to) = tile[line][run];
      continue;
    }
#pragma unroll 1
    for (int i = 0; i < kGradientRun && out_column + i < out.columns; ++i) {
      reinterpret_cast<uint16_t*>(to)[i] = reinterpret_cast<const uint16_t*>(&tile[line][run])[i];
    }
  }
}

template <Format kIn, bool kPacked16>
__global__ void __launch_bounds__(kRowThreads, kPacked16 ? 4 : 2)
    transpose_kernel(const __grid_constant__ TransposeParams params) {
  wait_for_predecessor();
  release_successor();
  if constexpr (kPacked16) {
    transpose_tile<PackedReader<formats::TraitOf<kIn>>>(params);
  } else {
    transpose_tile<ChunkReader<formats::TraitOf<kIn>>>(params);
  }
}

}  // namespace narrowmm::stages
