// Reads and writes a chunk of neighbouring codes in any layout: whole where they lie together, else
// one by one through the definitions in numerics/addressing.h.
#pragma once

#include "cuda/kernels/common/collectives.cuh"
#include "cuda/kernels/common/float_access.cuh"
#include "cuda/kernels/quantize/rows_params.h"
#include "numerics/formats/format_list.h"

namespace narrowmm::stages {

template <int kBits>
struct Chunk {
  static constexpr int kPerWord = 32 / kBits;
  static constexpr int kWords = kChunkValues / kPerWord;
  static constexpr int kAlignment = kWords == 2 ? 8 : 16;
  uint32_t words[kWords];

  uint32_t operator[](int i) const {
    return (words[i / kPerWord] >> (i % kPerWord * kBits)) & (~0u >> (32 - kBits));
  }
  // The place must hold zero.
  void put(int i, uint32_t code) { words[i / kPerWord] |= code << (i % kPerWord * kBits); }

  void load(const void* address) {
    if constexpr (kWords == 2) {
      const uint2 vector = *static_cast<const uint2*>(address);
      words[0] = vector.x;
      words[1] = vector.y;
    } else {
      load_words<false>(words, address);
    }
  }
  void store(void* address) const {
    if constexpr (kWords == 2) {
      *static_cast<uint2*>(address) = {words[0], words[1]};
    } else {
#pragma unroll
      for (int i = 0; i < kWords; i += 4) {
        static_cast<uint4*>(address)[i / 4] = {words[i], words[i + 1], words[i + 2], words[i + 3]};
      }
    }
  }

  // Stores the codes that fall inside [0, columns) of a row-major row. 4-bit columns are even.
  void store_in_row(char* row, int64_t column, int64_t columns) const {
    char* address = row + column * kBits / 8;
    if (column >= 0 && column + kChunkValues <= columns && is_aligned(address, kAlignment)) {
      return store(address);
    }
    store_part(*this, address, Part::of<kChunkValues>(column, columns));
  }

  static __noinline__ void store_part(Chunk chunk, char* address, Part part) {
#pragma unroll
    for (int byte = 0; byte < kWords * 4; ++byte) {
      if (part.has(byte * 8 / kBits))
        address[byte] = static_cast<char>(chunk.words[byte / 4] >> byte % 4 * 8);
    }
  }
};

// The address of a whole, aligned chunk whose codes lie together, or null.
template <int kBits>
char* whole_chunk(const Matrix& matrix, int64_t batch, int64_t row, int64_t column) {
  if (matrix.layout != Layout::kRowMajor && matrix.layout != Layout::kBlockMajor) return nullptr;
  if (column % kChunkValues != 0 || column < 0 || column + kChunkValues > matrix.columns) {
    return nullptr;
  }
  char* address = static_cast<char*>(matrix.data) +
                  formats::code_offset_bits(matrix, kBits, batch, row, column) / 8;
  return is_aligned(address, Chunk<kBits>::kAlignment) ? address : nullptr;
}

// One word of a chunk, code by code. Codes outside the matrix are zeros.
template <class F>
__noinline__ uint32_t gather_word(const Matrix& matrix, int64_t batch, int64_t row,
                                  int64_t column) {
  uint32_t word = 0;
#pragma unroll 1
  for (int shift = 0; shift < 32; shift += F::kBits, ++column) {
    if (column < 0 || column >= matrix.columns) continue;
    word |= formats::read_code<F>(matrix, batch, row, column) << shift;
  }
  return word;
}

// Half of a packed run. `position` is a multiple of kChunkValues.
template <class F, Layout kLayout>
Chunk<4> unpack_chunk(const Matrix& matrix, int64_t batch, int64_t row, int64_t position) {
  const formats::PackedRow<F> source(matrix, batch, formats::stored_row(matrix.row_map, row));
  const int shift = position % 32 == 0 ? 0 : 16;  // weights 4 to 7 make up the second half
  Chunk<4> chunk{};
#pragma unroll
  for (int lane = 0; lane < 4; ++lane) {
    const uint32_t codes = F::unpack_word(*source.word(position / 32, lane), kLayout) >> shift;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      chunk.put(formats::column_of_weight(kLayout, lane, i), (codes >> 4 * i) & 15);
    }
  }
  return chunk;
}

template <class F>
Chunk<F::kBits> read_chunk(const Matrix& matrix, int64_t batch, int64_t row, int64_t column) {
  Chunk<F::kBits> chunk;
  if (const char* address = whole_chunk<F::kBits>(matrix, batch, row, column)) {
    chunk.load(address);
    return chunk;
  }
#pragma unroll
  for (int i = 0; i < chunk.kWords; ++i) {
    chunk.words[i] = gather_word<F>(matrix, batch, row, column + i * chunk.kPerWord);
  }
  return chunk;
}

// The same for a column of 0 or more, and quick for packed layouts too.
template <class F>
Chunk<F::kBits> read_any_chunk(const Matrix& matrix, int64_t batch, int64_t row, int64_t column) {
  if constexpr (F::kPackedScaleBytes != 0) {
    const int64_t position = column + packed::leading_columns(matrix.column_phase);
    if (position % kChunkValues == 0 && column + kChunkValues <= matrix.columns) {
      if (matrix.layout == Layout::kPacked16) {
        return unpack_chunk<F, Layout::kPacked16>(matrix, batch, row, position);
      }
      if (F::kHasPacked8 && matrix.layout == Layout::kPacked8) {
        return unpack_chunk<F, Layout::kPacked8>(matrix, batch, row, position);
      }
    }
  }
  return read_chunk<F>(matrix, batch, row, column);
}

// The grid helps to zero what a tiled scale layout stores beyond the matrix.
template <class F>
void clear_scale_padding(const Matrix& matrix) {
  if constexpr (F::kHasScales) {
    if (matrix.scale_layout == ScaleLayout::kLinear) return;
    const int tile_rows = formats::scale_tile_rows(matrix.scale_layout);
    const int64_t rows = formats::scale_rows(matrix);
    const int64_t padded_rows = (rows + tile_rows - 1) / tile_rows * tile_rows;
    const int64_t columns = formats::scale_column_of<F>(matrix, matrix.columns - 1) + 1;

    for (int64_t i = grid_thread(); i < matrix.batches * padded_rows; i += grid_threads()) {
      const int64_t batch = i / padded_rows;
      const int64_t row = i - batch * padded_rows;
#pragma unroll 1
      for (int64_t column = row < rows ? columns : 0; column < matrix.scale_row_stride; ++column) {
        const int64_t offset = formats::scale_offset(matrix, batch, row, column);
        formats::store_code<typename F::Scale>(matrix.scales, offset, 0);
      }
    }
  }
}

}  // namespace narrowmm::stages
