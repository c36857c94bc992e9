#include "cpu/parallel.h"
#include "cpu/simd.h"
#include "cpu/spans.h"
#include "numerics/addressing.h"
#include "numerics/formats/format_list.h"

namespace narrowmm::cpu {
namespace {

int64_t offset_bits(const Matrix& matrix, int bits, const Span& span, int index) {
  return formats::code_offset_bits(matrix, bits, span.batch, span.row, span.first_column + index);
}

void store_bits(void* base, int64_t offset_bits, int bits, uint32_t code) {
  uint8_t* target = static_cast<uint8_t*>(base) + offset_bits / 8;
  if (bits == 32) return store_unaligned(target, code);
  if (bits == 16) return store_unaligned(target, static_cast<uint16_t>(code));
  const int64_t shift = offset_bits % 8;
  *target = static_cast<uint8_t>(bits == 8 ? code : (*target & (0xF0 >> shift)) | code << shift);
}

// Stores the leading codes that make whole adjacent bytes, and returns their number.
int write_adjacent_bytes(const Matrix& matrix, int bits, const Span& span, const uint32_t* codes) {
  const int64_t offset = offset_bits(matrix, bits, span, 0);
  if (matrix.layout != Layout::kRowMajor || bits > 8 || offset % 8 != 0) return 0;
  uint8_t* bytes = static_cast<uint8_t*>(matrix.data) + offset / 8;
  const int count = span.columns;
  if (bits == 8) {
    std::copy_n(codes, count, bytes);
    return count;
  }
  for (int64_t i = 0; i < count / 2; ++i) {
    bytes[i] = static_cast<uint8_t>(codes[2 * i] | codes[2 * i + 1] << 4);
  }
  return count / 2 * 2;
}

}  // namespace

void write_span(const Matrix& matrix, const Span& span, const float* values) {
  formats::PlainFormats::visit(matrix.format, [&]<class F>(F) {
    uint8_t* target =
        static_cast<uint8_t*>(matrix.data) + offset_bits(matrix, F::kBits, span, 0) / 8;
    vectorized([=, count = span.columns] {
      for (int i = 0; i < count; ++i) {
        formats::store_code<typename F::Element>(target, i, F::Element::encode(values[i]));
      }
    });
  });
}

void write_codes(const Matrix& matrix, const Span& span, const uint32_t* codes) {
  const int bits = formats::format_info(matrix.format).bits;
  for (int i = write_adjacent_bytes(matrix, bits, span, codes); i < span.columns; ++i) {
    store_bits(matrix.data, offset_bits(matrix, bits, span, i), bits, codes[i]);
  }
}

void write_scales(const Matrix& matrix, const Span& span, const uint32_t* codes, int count) {
  formats::visit_format(matrix.format, [&]<class F>(F) {
    if constexpr (F::kHasScales) {
      const int64_t row = formats::scale_row_of<F>(matrix, span.row);
      const int64_t first = formats::scale_column_of<F>(matrix, span.first_column);
      for (int i = 0; i < count; ++i) {
        formats::store_code<typename F::Scale>(
            matrix.scales, formats::scale_offset(matrix, span.batch, row, first + i), codes[i]);
      }
    }
  });
}

void clear_scale_padding(const Matrix& matrix) {
  const int bits = formats::format_info(matrix.format).scale_bytes * 8;
  if (bits == 0 || matrix.scale_layout == ScaleLayout::kLinear) return;
  const int64_t rows = formats::scale_rows(matrix);
  const int64_t columns = formats::scale_columns(matrix);
  const int64_t padded_rows = round_up(rows, formats::scale_tile_rows(matrix.scale_layout));
  parallel_for(matrix.batches, padded_rows, 1, [&](int64_t batch, int64_t row) {
    for (int64_t column = row < rows ? columns : 0; column < matrix.scale_row_stride; ++column) {
      store_bits(matrix.scales, formats::scale_offset(matrix, batch, row, column) * bits, bits, 0);
    }
  });
}

}  // namespace narrowmm::cpu
