// Copies codes and scales from any layout into one that is not packed.
#pragma once

#include "cuda/kernels/ptx/dependent_launch.cuh"
#include "cuda/kernels/quantize/code_chunks.cuh"

namespace narrowmm::stages {

// The inverse of gather_word().
template <class F>
__noinline__ void scatter_word(const Matrix& out, int64_t batch, int64_t row, int64_t column,
                               uint32_t word) {
#pragma unroll 1
  for (int shift = 0; shift < 32 && column < out.columns; shift += F::kBits, ++column) {
    const int64_t offset = formats::code_offset_bits(out, F::kBits, batch, row, column);
    if constexpr (F::kBits >= 8) {
      formats::store_code<typename F::Element>(out.data, offset / F::kBits, word >> shift);
    } else {
      // The low nibble is written first, unless the other one belongs to another view.
      uint8_t& byte = static_cast<uint8_t*>(out.data)[offset / 8];
      const int place = static_cast<int>(offset % 8);
      const bool keep = place != 0 || (out.layout == Layout::kColumnMajor && out.row_map.step > 1);
      byte = static_cast<uint8_t>((keep ? byte & (0xf0 >> place) : 0) | ((word >> shift) & 15)
                                                                            << place);
    }
  }
}

template <class F>
void convert_codes(const ConvertParams& params) {
  const Matrix& out = params.out;
  const int64_t chunks = (out.columns + kChunkValues - 1) / kChunkValues;
  // Neighbouring threads follow a column-major side, whose single codes need the help most.
  const bool rows_first =
      params.in.layout == Layout::kColumnMajor || out.layout == Layout::kColumnMajor;
  const int64_t inner = rows_first ? out.rows : chunks;
  const int64_t outer = rows_first ? chunks : out.rows;
  for (int64_t item = grid_thread(); item < out.batches * out.rows * chunks;
       item += grid_threads()) {
    const int64_t batch = item / inner / outer;
    const int64_t row = rows_first ? item % inner : item / inner % outer;
    const int64_t column = (rows_first ? item / inner % outer : item % inner) * kChunkValues;
    if (params.row_parity >= 0 && formats::stored_row(out.row_map, row) % 2 != params.row_parity) {
      continue;
    }
    const auto chunk = read_any_chunk<F>(params.in, batch, row, column);
    if (char* address = whole_chunk<F::kBits>(out, batch, row, column)) {
      chunk.store(address);
      continue;
    }
#pragma unroll
    for (int i = 0; i < chunk.kWords; ++i) {
      scatter_word<F>(out, batch, row, column + i * chunk.kPerWord, chunk.words[i]);
    }
  }
}

template <class F>
void convert_scales(const Matrix& in, const Matrix& out) {
  const int row_phase = F::kGroupRows > 1 ? out.row_phase : 0;
  const int64_t rows = (out.rows + row_phase + F::kGroupRows - 1) / F::kGroupRows;
  const int64_t columns = formats::scale_column_of<F>(out, out.columns - 1) + 1;
  for (int64_t item = grid_thread(); item < out.batches * rows * columns; item += grid_threads()) {
    const int64_t batch = item / columns / rows;
    const int64_t row = at_least<int64_t>(item / columns % rows * F::kGroupRows - row_phase, 0);
    const int64_t scale_column = item % columns;
    const int64_t column =
        at_least<int64_t>(scale_column * formats::group_size<F>(out) - out.column_phase, 0);
    formats::copy_block_scale<F>(in, out, batch, row, column);
  }
  clear_scale_padding<F>(out);
}

template <Format kFormat>
__global__ void __launch_bounds__(kRowThreads, 2)
    convert_kernel(const __grid_constant__ ConvertParams params) {
  using F = formats::TraitOf<kFormat>;
  wait_for_predecessor();
  release_successor();
  convert_codes<F>(params);
  if constexpr (F::kHasScales) {
    if (params.row_parity != 1) convert_scales<F>(params.in, params.out);
  }
}

}  // namespace narrowmm::stages
