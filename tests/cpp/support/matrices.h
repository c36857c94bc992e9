// Matrices that own their memory, exactly sized so that a sanitizer sees any overrun.
#pragma once

#include <cstdint>
#include <vector>

#include "narrowmm/matrix.h"

namespace narrowmm::testing {

struct Shape {
  int64_t batches = 1;
  int64_t rows = 1;
  int64_t columns = 1;
};

struct Storage {
  Layout layout = Layout::kRowMajor;
  ScaleLayout scale_layout = ScaleLayout::kLinear;
  int32_t shuffle = 0;
  int32_t group_size = 32;
  int32_t row_phase = 0;
  int32_t column_phase = 0;
};

// Starts filled with 0xFF, which is NaN in most formats. Global scales start at 1.
struct Owned : Matrix {
  Owned(Format wanted, Shape shape, Storage storage = {});
  Owned(Owned&&) = default;
  Owned(const Owned&) = delete;

  std::vector<uint8_t> bytes;
  std::vector<uint8_t> scale_bytes;
  std::vector<float> global_scales;
};

std::vector<Format> all_formats();
const char* name_of(Format format);

// FP32, filled up with zeros.
Owned matrix_of(Shape shape, const std::vector<float>& leading_values);
// Magnitudes vary from one run of columns to the next, so that neighbouring scales differ.
Owned random_matrix(Format format, Shape shape, unsigned seed, Storage storage = {});
Owned quantized(const Matrix& in, Format format, Storage storage = {});
Owned converted(const Owned& in, Storage storage);

// Element by element from the format's definition, not from the backend's vector code.
float value_at(const Matrix& matrix, int64_t batch, int64_t row, int64_t column);
std::vector<float> values_of(const Matrix& matrix);
double dot(const Matrix& x, int64_t x_batch, int64_t x_row, const Matrix& weights, int64_t batch,
           int64_t channel);

// The first `count` bytes.
std::vector<int> head(const std::vector<uint8_t>& bytes, int count);

}  // namespace narrowmm::testing
