// Expands weights of any format and layout to BF16, and stores their columns as rows.
//
// Four threads share two neighbouring rows of a chunk. For each of its 16 columns, a thread puts
// the two rows' values into one word of shared memory, from which whole runs are then stored.
#pragma once

#include "cuda/kernels/backward/params.h"
#include "cuda/kernels/quantize/dequantize.cuh"

namespace narrowmm::stages {

inline float channel_scale_of(const formats::Transposition& step, int batch, int row) {
  return formats::read_vector(step.channel_scale, batch, formats::stored_row(step.in.row_map, row),
                              1);
}

// A row in any layout, of which a thread takes neighbouring columns. Its values are read() *
// factor.
template <class F>
struct AnyRow {
  static int column_of(int lane, int i) { return lane * kChunkValues + i; }

  AnyRow(const formats::Transposition& step, int batch, int index)
      : in(step.in), row{batch, index}, factor(channel_scale_of(step, batch, index)) {}

  Floats<kChunkValues> read(uint32_t chunk, int lane) const {
    const int64_t column = chunk * packed::kChunkColumns + column_of(lane, 0);
    if (column >= in.columns) return {};
    const auto codes = read_any_chunk<F>(in, row.batch, row.index, column);
    return chunk_values<F>(in, row, column, codes, false);
  }

  const Matrix& in;
  Row row;
  float factor;
};

// The same in Layout::kPacked16, by the GEMM's own decoder: a thread takes what it would in an MMA.
template <class F>
struct Packed16Row {
  using Source = formats::PackedRow<F>;
  static int column_of(int lane, int i) { return packed::column_of_weight16(lane, i); }

  Packed16Row(const formats::Transposition& step, int batch, int index)
      : source(step.in, batch, formats::stored_row(step.in.row_map, index)),
        exponent(*source.exponent),
        factor(F::template row_factor<Format::kBf16>(exponent) *
               formats::read_global_scale(step.in, batch) * channel_scale_of(step, batch, index)) {}

  Floats<kChunkValues> read(uint32_t chunk, int lane) const {
    const uint2 words = *reinterpret_cast<const uint2*>(source.word(int64_t{chunk} * 2, lane));
    const int64_t group = int64_t{chunk} * Source::kScalesPerChunk;
    formats::ChunkScales scales;
    if constexpr (F::kGroupSizeVaries) {
      scales = F::paired({*source.scale(group)}, {*source.scale(group + 1)});
    } else if constexpr (F::kPackedScaleBytes == 2) {
      scales.low = *reinterpret_cast<const uint16_t*>(source.scale(group));
    } else {
      scales.low = *reinterpret_cast<const uint32_t*>(source.scale(group));
    }
    if constexpr (F::kHasZeroPoints) scales.zero_points = *source.zero_points(chunk);

    uint32_t pairs[kChunkValues / 2];
    F::template decode_chunk<Format::kBf16>(words, scales, exponent, pairs);
    Floats<kChunkValues> values;
#pragma unroll
    for (int i = 0; i < kChunkValues; ++i) {
      values[i] = formats::Pair<Format::kBf16>::half(pairs[i / 2], i % 2);
    }
    return values;
  }

  Source source;
  uint32_t exponent;
  float factor;
};

inline constexpr int kTileRuns = kTransposedRows / kValueRun;
// The spare run spreads the columns of a warp's lanes over the banks.
using TransposedTile = uint4[packed::kChunkColumns][kTileRuns + 1];

// The tile's first line is row `first_row` of the batch, which may be negative.
inline void store_tile(const TransposedTile& tile, const Matrix& out, int batch, int first_row,
                       int first_column) {
  constexpr int kLinesAtOnce = kRowThreads / kTileRuns;
  const int run = threadIdx.x % kTileRuns;
  const int own_line = threadIdx.x / kTileRuns;
  const int column = first_column + run * kValueRun;
  const int count = at_most(static_cast<int>(out.columns) - column, kValueRun);
  char* to = static_cast<char*>(out.data) + batch * out.batch_stride_bytes +
             (first_row + own_line) * out.row_stride_bytes + column * 2;
  const bool whole = count == kValueRun && is_aligned(to, 16);  // the strides are aligned
#pragma unroll
  for (int pass = 0; pass < packed::kChunkColumns; pass += kLinesAtOnce) {
    const uint4& values = tile[own_line + pass][run];
    const bool inside = static_cast<uint32_t>(first_row + own_line + pass) < out.rows;
    if (inside && whole) *reinterpret_cast<uint4*>(to) = values;
#pragma unroll 1
    for (int i = 0; inside && !whole && i < count; ++i) {
      reinterpret_cast<uint16_t*>(to)[i] = reinterpret_cast<const uint16_t*>(&values)[i];
    }
    to += kLinesAtOnce * out.row_stride_bytes;
  }
}

template <class Reader>
void transpose_chunks(const TransposeParams& params) {
  static_assert(kRowThreads == kTransposedRows / 2 * 4);
  __shared__ TransposedTile tile;
  const formats::Transposition& step = params.step;
  const int first_row = blockIdx.x % params.row_tiles * kTransposedRows;
  const uint32_t group = blockIdx.x / params.row_tiles % params.chunk_groups;
  const int out_batch = blockIdx.x / params.row_tiles / params.chunk_groups;
  const int batch = step.first_batch + out_batch;
  if (step.counts != nullptr && step.counts[batch] == 0) return;

  const int lane = threadIdx.x % 4;
  const int pair = threadIdx.x / 4;
  // Past the last row that one is read again, and not stored.
  const int last_row = static_cast<int>(step.out.columns) - 1;
  const Reader even(step, batch, at_most(first_row + 2 * pair, last_row));
  const Reader odd(step, batch, at_most(first_row + 2 * pair + 1, last_row));
  const uint32_t first_chunk = params.first_chunk + group * kTransposedChunks;
  const uint32_t end_chunk = at_most(first_chunk + kTransposedChunks, params.end_chunk);
#pragma unroll 1
  for (uint32_t chunk = first_chunk; chunk < end_chunk; ++chunk) {
    const Floats<kChunkValues> low = even.read(chunk, lane);
    const Floats<kChunkValues> high = odd.read(chunk, lane);
    __syncthreads();
#pragma unroll
    for (int i = 0; i < kChunkValues; ++i) {
      reinterpret_cast<uint32_t*>(tile[Reader::column_of(lane, i)])[pair] =
          round_to_bf16_pair(low[i] * even.factor, high[i] * odd.factor);
    }
    __syncthreads();
    const int column = static_cast<int>(chunk) * packed::kChunkColumns - params.leading_columns;
    store_tile(tile, step.out, out_batch, column - step.first_column, first_row);
  }
}

template <Format kIn, bool kPacked16>
__global__ void __launch_bounds__(kRowThreads, kPacked16 ? 4 : 2)
    transpose_kernel(const __grid_constant__ TransposeParams params) {
  wait_for_predecessor();
  release_successor();
  if constexpr (kPacked16) {
    transpose_chunks<Packed16Row<formats::TraitOf<kIn>>>(params);
  } else {
    transpose_chunks<AnyRow<formats::TraitOf<kIn>>>(params);
  }
}

}  // namespace narrowmm::stages
