#include "support/matrices.h"

#include <cmath>
#include <cstring>
#include <random>

#include "cpu/backend.h"
#include "cpu/parallel.h"
#include "numerics/addressing.h"
#include "numerics/formats/format_list.h"

namespace narrowmm::testing {

Owned::Owned(Format wanted, Shape shape, Storage storage)
    : Matrix{.format = wanted,
             .layout = storage.layout,
             .batches = shape.batches,
             .rows = shape.rows,
             .columns = shape.columns,
             .row_map = {.shuffle = storage.shuffle},
             .scale_layout = storage.scale_layout,
             .group_size = storage.group_size,
             .row_phase = storage.row_phase,
             .column_phase = storage.column_phase,
             .packed_version = packed::kVersion} {
  const formats::FormatInfo info = formats::format_info(format);
  const int64_t row_bytes = cpu::divide_up(columns * info.bits, 8);
  if (formats::is_packed(layout)) {
    batch_stride_bytes = formats::packed_matrix_bytes(*this);
  } else if (layout == Layout::kColumnMajor) {
    row_stride_bytes = cpu::divide_up(rows * info.bits, 8);
    batch_stride_bytes = columns * row_stride_bytes;
  } else if (layout == Layout::kBlockMajor) {
    row_stride_bytes = rows * 128;
    batch_stride_bytes = cpu::divide_up(row_bytes, 128) * row_stride_bytes;
  } else {
    row_stride_bytes = layout == Layout::kSparse ? row_bytes / 2 : row_bytes;
    batch_stride_bytes = rows * row_stride_bytes;
  }
  bytes.assign(batches * batch_stride_bytes, 0xFF);
  data = bytes.data();

  if (!formats::is_packed(layout)) {
    scale_row_stride =
        cpu::round_up(formats::scale_columns(*this), scale_layout == ScaleLayout::kLinear ? 1 : 4);
    scale_batch_stride = scale_row_stride * cpu::round_up(formats::scale_rows(*this),
                                                          formats::scale_tile_rows(scale_layout));
    scale_bytes.assign(batches * scale_batch_stride * info.scale_bytes, 0xFF);
    scales = scale_bytes.data();
  }
  if (info.has_global_scale) {
    global_scales.assign(batches, 1);
    global_scale = global_scales.data();
  }
}

std::vector<Format> all_formats() {
  std::vector<Format> result;
  for (int i = 0; i < formats::kFormatCount; ++i) {
    const auto format = static_cast<Format>(i);
    if (formats::format_info(format).has_quantizer) result.push_back(format);
  }
  return result;
}

const char* name_of(Format format) { return formats::format_info(format).name; }

Owned matrix_of(Shape shape, const std::vector<float>& leading_values) {
  Owned matrix(Format::kFp32, shape);
  std::memset(matrix.data, 0, matrix.bytes.size());
  std::copy(leading_values.begin(), leading_values.end(), static_cast<float*>(matrix.data));
  return matrix;
}

Owned random_matrix(Format format, Shape shape, unsigned seed, Storage storage) {
  std::minstd_rand generator(seed);
  std::vector<float> values(shape.batches * shape.rows * shape.columns);
  float size = 0;
  for (size_t i = 0; i < values.size(); ++i) {
    if (i % 24 == 0) size = std::ldexp(1e-3F, -static_cast<int>(generator() % 4));
    values[i] = size * (static_cast<float>(generator() % 2001) - 1000);
  }
  return quantized(matrix_of(shape, values), format, storage);
}

Owned quantized(const Matrix& in, Format format, Storage storage) {
  Owned out(format, {in.batches, in.rows, in.columns}, storage);
  cpu::quantize({}, in, out, {});
  return out;
}

Owned converted(const Owned& in, Storage storage) {
  storage.group_size = in.group_size;
  storage.row_phase = in.row_phase;
  storage.column_phase = in.column_phase;
  Owned out(in.format, {in.batches, in.rows, in.columns}, storage);
  std::copy(in.global_scales.begin(), in.global_scales.end(), out.global_scales.begin());
  cpu::convert({}, in, out);
  return out;
}

float value_at(const Matrix& matrix, int64_t batch, int64_t row, int64_t column) {
  return formats::visit_format(matrix.format, [&]<class F>(F) {
    return formats::read_value<F>(matrix, batch, row, column);
  });
}

std::vector<float> values_of(const Matrix& matrix) {
  std::vector<float> values(matrix.batches * matrix.rows * matrix.columns);
  for (int64_t i = 0; i < std::ssize(values); ++i) {
    const int64_t row = i / matrix.columns;
    values[i] = value_at(matrix, row / matrix.rows, row % matrix.rows, i % matrix.columns);
  }
  return values;
}

double dot(const Matrix& x, int64_t x_batch, int64_t x_row, const Matrix& weights, int64_t batch,
           int64_t channel) {
  double sum = 0;
  for (int64_t k = 0; k < x.columns; ++k) {
    sum += double{value_at(x, x_batch, x_row, k)} * value_at(weights, batch, channel, k);
  }
  return sum;
}

std::vector<int> head(const std::vector<uint8_t>& bytes, int count) {
  return {bytes.begin(), bytes.begin() + count};
}

}  // namespace narrowmm::testing
