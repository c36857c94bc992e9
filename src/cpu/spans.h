// Reading and writing part of one row. Everything else in the backend is free of formats and
// layouts because it goes through these.
#pragma once

#include <algorithm>

#include "narrowmm/matrix.h"

namespace narrowmm::cpu {

// The most columns that a caller buffers on its stack: a multiple of every scale group.
inline constexpr int kSpanColumns = 512;

struct Span {
  int64_t batch = 0;
  int64_t row = 0;
  int64_t first_column = 0;
  int columns = 0;
};

// Calls body(span) for each piece of a row of `columns` columns.
template <class Body>
void for_each_span(int64_t batch, int64_t row, int64_t columns, const Body& body) {
  for (int64_t first = 0; first < columns; first += kSpanColumns) {
    body(Span{batch, row, first,
              static_cast<int>(std::min<int64_t>(kSpanColumns, columns - first))});
  }
}

// Code times block scale, for any format and layout. The global scale is left to the caller.
void read_span(const Matrix& matrix, const Span& span, float* values);

// Rounds values into a row-major FP32, BF16 or FP16 matrix.
void write_span(const Matrix& matrix, const Span& span, const float* values);

// Stores codes in a row-, column- or block-major matrix. A 4-bit code's neighbour in its byte is
// read and written back, so no other thread may own it.
void write_codes(const Matrix& matrix, const Span& span, const uint32_t* codes);

// Stores the scale of the block that holds an element, and those of the next count - 1 blocks.
void write_scales(const Matrix& matrix, const Span& span, const uint32_t* codes, int count);

// Zeroes what a tiled scale layout holds beyond the matrix.
void clear_scale_padding(const Matrix& matrix);

}  // namespace narrowmm::cpu
