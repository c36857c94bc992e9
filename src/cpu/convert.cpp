#include <atomic>
#include <cstring>

#include "cpu/backend.h"
#include "cpu/parallel.h"
#include "cpu/spans.h"
#include "numerics/balance.h"
#include "numerics/formats/format_list.h"
#include "numerics/packing.h"

namespace narrowmm::cpu {
namespace {

// A thread takes this many rows at a time. No shuffle crosses such a run, so neither does a byte of
// column-major 4-bit codes.
constexpr int64_t kTaskRows = 32;

template <class Body>
void for_each_row(const Matrix& matrix, const Body& body) {
  parallel_for(matrix.batches, divide_up(matrix.rows, kTaskRows), kTaskRows * matrix.columns,
               [&](int64_t batch, int64_t task) {
                 const int64_t end = std::min((task + 1) * kTaskRows, matrix.rows);
                 for (int64_t row = task * kTaskRows; row < end; ++row) body(batch, row);
               });
}

// Checkpoints are row-major. With that known, all the addressing folds into one pointer.
template <class F>
[[gnu::flatten]] void pack_whole_run(const uint8_t* codes, const formats::PackedRow<F>& target,
                                     int64_t run, Layout layout) {
  const Matrix source{.rows = 1, .columns = 32, .data = const_cast<uint8_t*>(codes)};
  uint32_t words[4];
#pragma GCC unroll 4
  for (int lane = 0; lane < 4; ++lane) {
    words[lane] = layout == Layout::kPacked8
                      ? formats::packed_word<F>(source, 0, 0, 0, lane, Layout::kPacked8)
                      : formats::packed_word<F>(source, 0, 0, 0, lane, Layout::kPacked16);
  }
  for (int lane = 0; lane < 4; ++lane) *target.word(run, lane) = words[lane];
}

template <class F>
void pack_row(const Matrix& in, const Matrix& out, int64_t batch, int64_t row) {
  const formats::PackedRow<F> target(out, batch, formats::stored_row(out.row_map, row));
  const uint32_t exponent = formats::row_exponent<F>(in, batch, row, out.layout);
  *target.exponent = static_cast<uint8_t>(exponent);
  bool spread = false;
  for (int64_t chunk = 0; chunk < target.chunks; ++chunk) {
    spread |= formats::pack_chunk_scales<F>(in, batch, row, chunk, exponent, out.layout, target);
  }
  for (int64_t run = 0; run < 2 * target.chunks; ++run) {
    const int64_t first = run * 32 - packed::leading_columns(in.column_phase);
    if (in.layout == Layout::kRowMajor && first >= 0 && first % 2 == 0 &&
        first + 32 <= in.columns) {
      const int64_t offset = formats::code_offset_bits(in, F::kBits, batch, row, first) / 8;
      pack_whole_run(static_cast<const uint8_t*>(in.data) + offset, target, run, out.layout);
      continue;
    }
    for (int lane = 0; lane < 4; ++lane) {
      *target.word(run, lane) = formats::packed_word<F>(in, batch, row, run, lane, out.layout);
    }
  }
  formats::Balance balance;
  if (formats::may_be_lopsided<F>(out.layout)) {
    for (int64_t run = 0; run < 2 * target.chunks; ++run) balance.add_run(out, target, run);
  }
  *target.mark = packed::row_mark(out.layout == Layout::kPacked8, spread, balance.is_lopsided());
}

template <class F>
void pack_padding_row(const Matrix& out, int64_t batch, int64_t stored_row) {
  const formats::PackedRow<F> target(out, batch, stored_row);
  *target.exponent = formats::padding_row_exponent<F>();
  *target.mark = packed::row_mark(out.layout == Layout::kPacked8);
  for (int64_t chunk = 0; chunk < target.chunks; ++chunk) {
    formats::pack_chunk_scales<F>(out, batch, out.rows, chunk, 0, out.layout, target);
  }
  for (int64_t run = 0; run < 2 * target.chunks; ++run) {
    for (int lane = 0; lane < 4; ++lane) *target.word(run, lane) = F::pack_word(0, out.layout);
  }
}

template <class F>
void pack(const Matrix& in, const Matrix& out) {
  for_each_row(out, [&](int64_t batch, int64_t row) { pack_row<F>(in, out, batch, row); });
  const int64_t rows = formats::stored_rows(out);
  for (int64_t batch = 0; batch < out.batches; ++batch) {
    for (int64_t row = rows; row < round_up(rows, packed::kPanelRows); ++row) {
      pack_padding_row<F>(out, batch, row);
    }
  }
}

void copy_codes(const Matrix& in, const Matrix& out, int64_t batch, int64_t row) {
  const int bits = formats::format_info(in.format).bits;
  if (in.layout == Layout::kRowMajor && out.layout == Layout::kRowMajor &&
      in.columns * bits % 8 == 0) {
    const auto start = [&](const Matrix& matrix) {
      return static_cast<uint8_t*>(matrix.data) +
             formats::code_offset_bits(matrix, bits, batch, row, 0) / 8;
    };
    std::memmove(start(out), start(in), in.columns * bits / 8);
    return;
  }
  for_each_span(batch, row, in.columns, [&](const Span& span) {
    uint32_t codes[kSpanColumns];
    formats::visit_format(in.format, [&]<class F>(F) {
      for (int i = 0; i < span.columns; ++i) {
        codes[i] = formats::read_code<F>(in, batch, row, span.first_column + i);
      }
    });
    write_codes(out, span, codes);
  });
}

void copy_scales(const Matrix& in, const Matrix& out, int64_t batch, int64_t row) {
  const formats::FormatInfo info = formats::format_info(out.format);
  const bool opens_block = row == 0 || (row + out.row_phase) % info.group_rows == 0;
  if (!info.has_scales() || !opens_block) return;
  const int group = formats::group_size(out);
  formats::visit_format(in.format, [&]<class F>(F) {
    if constexpr (F::kHasScales) {
      for (int64_t start = -(out.column_phase % group); start < out.columns; start += group) {
        formats::copy_block_scale<F>(in, out, batch, row, std::max<int64_t>(start, 0));
      }
    }
  });
}

}  // namespace

void convert(const Context& /*context*/, const Matrix& in, const Matrix& out) {
  if (formats::is_packed(out.layout)) {
    return formats::visit_format(out.format, [&]<class F>(F) {
      if constexpr (F::kPackedScaleBytes != 0) pack<F>(in, out);
    });
  }
  clear_scale_padding(out);
  for_each_row(out, [&](int64_t batch, int64_t row) {
    copy_codes(in, out, batch, row);
    copy_scales(in, out, batch, row);
  });
}

bool fits_packed8(const Context& /*context*/, const Matrix& weights) {
  std::atomic<bool> fits = true;
  formats::visit_format(weights.format, [&]<class F>(F) {
    if constexpr (F::kHasPacked8) {
      for_each_row(weights, [&](int64_t batch, int64_t row) {
        if (formats::find_row_exponent<F>(weights, batch, row, Layout::kPacked8) < 0) fits = false;
      });
    }
  });
  return fits;
}

}  // namespace narrowmm::cpu
