// Writes the layouts of numerics/packed_layout.h, a warp per row, as numerics/packing.h defines
// them.
#pragma once

#include "cuda/kernels/ptx/dependent_launch.cuh"
#include "cuda/kernels/quantize/code_chunks.cuh"
#include "numerics/balance.h"
#include "numerics/packing.h"

namespace narrowmm::stages {

// formats::find_row_exponent(), with the row's groups spread over a warp.
template <class F>
int find_exponent_in_warp(const Matrix& in, int64_t batch, int64_t row, Layout layout) {
  uint32_t key = F::exponent_key(0, false);
  uint32_t least_scale = ~0u;
  for (int64_t group = lane_index(); group < formats::packed_groups<F>(in); group += kWarpLanes) {
    const formats::SourceGroup source = formats::read_group<F>(in, batch, row, group);
    key = at_least(key, F::exponent_key(source.scale, source.has_values));
    if (source.has_values) least_scale = at_most(least_scale, source.scale);
  }
  const uint32_t exponent = __reduce_max_sync(kAllLanes, key) & 255;
  least_scale = __reduce_min_sync(kAllLanes, least_scale);
  const bool holds = F::holds_scale(least_scale, least_scale != ~0u, exponent, layout);
  return holds ? static_cast<int>(exponent) : -1;
}

// The four lanes' words for the 32 columns from `column`.
template <class F, Layout kLayout>
void pack_run(const Matrix& in, int64_t batch, int64_t row, int64_t column, uint32_t (&words)[4]) {
  const Chunk<4> halves[2] = {read_chunk<F>(in, batch, row, column),
                              read_chunk<F>(in, batch, row, column + kChunkValues)};
#pragma unroll
  for (int lane = 0; lane < 4; ++lane) {
    uint32_t codes = 0;
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      const int within = formats::column_of_weight(kLayout, lane, i);
      codes |= halves[within / kChunkValues][within % kChunkValues] << 4 * i;
    }
    words[lane] = F::pack_word(codes, kLayout);
  }
}

// Of a row that the warp has just written.
template <class F>
bool is_lopsided(const Matrix& matrix, const formats::PackedRow<F>& row) {
  __syncwarp();
  formats::Balance balance;
  for (int64_t run = lane_index(); run < 2 * row.chunks; run += kWarpLanes)
    balance.add_run(matrix, row, run);
  for (int step = 1; step < kWarpLanes; step *= 2) {
    balance.of_means += __shfl_xor_sync(kAllLanes, balance.of_means, step);
    balance.of_weights += __shfl_xor_sync(kAllLanes, balance.of_weights, step);
  }
  return balance.is_lopsided();
}

template <class F, Layout kLayout>
void pack_row(const MatrixPair& params, int64_t batch, int64_t row) {
  const Matrix& in = params.in;
  const Matrix& out = params.out;
  const bool padding = row >= out.rows;
  const int64_t stored =
      padding ? formats::stored_rows(out) + row - out.rows : formats::stored_row(out.row_map, row);
  const formats::PackedRow<F> target(out, batch, stored);
  const int found = padding ? formats::padding_row_exponent<F>()
                            : find_exponent_in_warp<F>(in, batch, row, kLayout);
  const uint32_t exponent = found < 0 ? formats::E8M0::kNan : found;
  if (lane_index() == 0) *target.exponent = static_cast<uint8_t>(exponent);

  bool spread = false;
  for (int64_t chunk = lane_index(); chunk < target.chunks; chunk += kWarpLanes) {
    // Columns left of the matrix read as zeros.
    const int64_t column =
        padding ? -packed::kChunkColumns
                : chunk * packed::kChunkColumns - packed::leading_columns(in.column_phase);
    uint32_t first[4];
    uint32_t second[4];
    pack_run<F, kLayout>(in, batch, row, column, first);
    pack_run<F, kLayout>(in, batch, row, column + 32, second);
    static_assert(packed::word_offset(0, 1, 0) == 8 && packed::word_offset(0, 0, 1) == 4);
    uint4* words = reinterpret_cast<uint4*>(target.word(2 * chunk, 0));
    words[0] = {first[0], second[0], first[1], second[1]};
    words[1] = {first[2], second[2], first[3], second[3]};
    spread |= formats::pack_chunk_scales<F>(in, batch, row, chunk, exponent, kLayout, target);
  }
  spread = __any_sync(kAllLanes, spread);
  const bool lopsided = formats::may_be_lopsided<F>(kLayout) && is_lopsided(out, target);
  if (lane_index() == 0)
    *target.mark = packed::row_mark(kLayout == Layout::kPacked8, spread, lopsided);
}

// Rows past the view's are the last panel's padding.
template <Format kFormat, Layout kLayout>
__global__ void __launch_bounds__(kRowThreads, 2)
    pack_kernel(const __grid_constant__ MatrixPair params) {
  wait_for_predecessor();
  release_successor();
  const Matrix& out = params.out;
  const int64_t stored = formats::stored_rows(out);
  const int64_t rows = out.rows + packed::panels(stored) * packed::kPanelRows - stored;
  for (int64_t i = grid_thread() / kWarpLanes; i < out.batches * rows;
       i += grid_threads() / kWarpLanes) {
    pack_row<formats::TraitOf<kFormat>, kLayout>(params, i / rows, i % rows);
  }
}

template <Format kFormat, Layout kLayout>
__global__ void __launch_bounds__(kRowThreads, 2)
    fits_kernel(const __grid_constant__ FitsParams params) {
  wait_for_predecessor();
  release_successor();
  const Matrix& in = params.in;
  for (int64_t i = grid_thread() / kWarpLanes; i < in.batches * in.rows;
       i += grid_threads() / kWarpLanes) {
    const int exponent =
        find_exponent_in_warp<formats::TraitOf<kFormat>>(in, i / in.rows, i % in.rows, kLayout);
    if (exponent < 0 && lane_index() == 0) *params.misfit = 1;
  }
}

}  // namespace narrowmm::stages
