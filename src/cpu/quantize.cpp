#include "cpu/quantize.h"

#include <atomic>

#include "cpu/backend.h"
#include "cpu/parallel.h"
#include "cpu/simd.h"
#include "cpu/spans.h"
#include "numerics/addressing.h"
#include "numerics/formats/format_list.h"
#include "numerics/scale_search.h"

namespace narrowmm::cpu {
namespace {

using formats::GlobalScale;

// Up to kSpanColumns values of a row, cut where scale groups end.
struct Piece {
  static constexpr int kMostGroups = kSpanColumns / 16;

  int columns = 0;
  int first_group_columns = 0;  // fewer than the others under a column phase
  int group_columns = 0;
  float values[kSpanColumns];
  uint32_t codes[kSpanColumns];
  uint32_t extents[kMostGroups];
  uint32_t scales[kMostGroups];

  // Calls body(group, first, end) and returns the number of groups.
  template <class Body>
  int for_each_group(const Body& body) const {
    int group = 0;
    for (int first = 0, end = first_group_columns; first < columns;
         first = end, end += group_columns) {
      body(group++, first, std::min(end, columns));
    }
    return group;
  }
};

void grow_extents(Format format, Piece& piece) {
  formats::visit_format(format, [&]<class F>(F) {
    if constexpr (F::kHasScales && F::kHasQuantizer) {
      vectorized([&] {
        piece.for_each_group([&](int group, int first, int end) {
          uint32_t extent = piece.extents[group];
          for (int i = first; i < end; ++i) extent = std::max(extent, F::extent(piece.values[i]));
          piece.extents[group] = extent;
        });
      });
    }
  });
}

// Fills in the codes and scales, and returns the number of scales.
int encode(Format format, GlobalScale global, Piece& piece) {
  int groups = 0;
  formats::visit_format(format, [&]<class F>(F) {
    if constexpr (F::kHasQuantizer) {
      vectorized([&] {
        groups = piece.for_each_group([&](int group, int first, int end) {
          const formats::BlockScale block = F::choose_scale(piece.extents[group], global);
          piece.scales[group] = block.code;
          for (int i = first; i < end; ++i) piece.codes[i] = F::encode(piece.values[i], block);
        });
      });
    }
  });
  return groups;
}

uint32_t finite_row_extent(const Matrix& in, int64_t batch, int64_t row) {
  uint32_t extent = 0;
  for_each_span(batch, row, in.columns, [&](const Span& span) {
    float values[kSpanColumns];
    read_span(in, span, values);
    vectorized([&] {
      uint32_t largest = extent;
      for (int i = 0; i < span.columns; ++i) {
        largest = std::max(largest, formats::finite_extent(values[i]));
      }
      extent = largest;
    });
  });
  return extent;
}

GlobalScale global_scale_for(Format format, uint32_t extent) {
  return formats::visit_format(format, [&]<class F>(F) { return F::measure_global_scale(extent); });
}

GlobalScale measure_batches(const Matrix& in, int64_t first_batch, int64_t batches, Format format) {
  std::atomic<uint32_t> extent = 0;
  parallel_for(batches, in.rows, in.columns, [&](int64_t batch, int64_t row) {
    const uint32_t found = finite_row_extent(in, first_batch + batch, row);
    uint32_t known = extent;
    while (found > known && !extent.compare_exchange_weak(known, found)) {
    }
  });
  return global_scale_for(format, extent);
}

// Quantises batches that share a global scale.
void quantize_batches(const Matrix& in, const Matrix& out, int64_t first_batch, int64_t batches,
                      GlobalScale global) {
  const int64_t group_rows = formats::format_info(out.format).group_rows;
  const int64_t phase = out.row_phase % group_rows;
  parallel_for(batches, divide_up(out.rows + phase, group_rows), group_rows * out.columns,
               [&](int64_t batch, int64_t group) {
                 const int64_t first = std::max<int64_t>(group * group_rows - phase, 0);
                 const int64_t end = std::min((group + 1) * group_rows - phase, out.rows);
                 quantize_rows(in, out, first_batch + batch, first, end - first, global);
               });
}

void search_scales(const Matrix& in, const Matrix& out) {
  const int64_t blocks = formats::scale_columns(out);
  parallel_for(out.batches, out.rows, out.columns, [&](int64_t batch, int64_t row) {
    formats::visit_format(out.format, [&]<class F>(F) {
      if constexpr (F::kSearch.step != 0) {
        formats::PlainFormats::visit(in.format, [&]<class In>(In) {
          vectorized([&] {
            for (int64_t block = 0; block < blocks; ++block) {
              formats::BlockSearch<F, In>(in, out, batch, row, block).run();
            }
          });
        });
      }
    });
  });
}

}  // namespace

GlobalScale measure_row(const Matrix& in, int64_t batch, int64_t row, Format format) {
  return global_scale_for(format, finite_row_extent(in, batch, row));
}

void quantize_rows(const Matrix& in, const Matrix& out, int64_t batch, int64_t first_row,
                   int64_t rows, GlobalScale global) {
  const int group = formats::group_size(out);
  const bool is_whole_row = group == formats::kWholeRow;
  Piece piece;
  piece.group_columns = std::min(group, kSpanColumns);
  piece.first_group_columns = piece.group_columns;
  piece.extents[0] = 0;
  const auto read = [&](const Span& span) {
    piece.columns = span.columns;
    read_span(in, span, piece.values);
  };

  if (is_whole_row && formats::format_info(out.format).has_scales()) {
    for_each_span(batch, first_row, out.columns, [&](const Span& span) {
      read(span);
      grow_extents(out.format, piece);
    });
  }
  for (Span span{.batch = batch}; span.first_column < out.columns;
       span.first_column += span.columns) {
    const int phase = is_whole_row || span.first_column > 0 ? 0 : out.column_phase % group;
    span.columns =
        static_cast<int>(std::min<int64_t>(kSpanColumns - phase, out.columns - span.first_column));
    piece.first_group_columns = piece.group_columns - phase;
    if (!is_whole_row) {
      std::ranges::fill(piece.extents, 0);
      for (span.row = first_row; span.row < first_row + rows; ++span.row) {
        read(span);
        grow_extents(out.format, piece);
      }
    }
    for (span.row = first_row; span.row < first_row + rows; ++span.row) {
      if (is_whole_row || rows > 1) read(span);
      write_scales(out, span, piece.scales, encode(out.format, global, piece));
      write_codes(out, span, piece.codes);
    }
  }
}

void quantize(const Context& /*context*/, const Matrix& in, const Matrix& out,
              const QuantizeOptions& options) {
  clear_scale_padding(out);
  const bool has_global =
      formats::format_info(out.format).has_global_scale && out.global_scale != nullptr;
  const int64_t sharing = has_global && out.global_scale_stride != 0 ? 1 : out.batches;
  for (int64_t batch = 0; batch < out.batches; batch += sharing) {
    GlobalScale global;
    if (has_global && options.measure_global_scale) {
      global = measure_batches(in, batch, sharing, out.format);
      out.global_scale[batch * out.global_scale_stride] = global.decode;
    } else if (has_global) {
      const float given = formats::read_global_scale(out, batch);
      global = options.global_scale_encodes ? GlobalScale::from_encode(given)
                                            : GlobalScale::from_decode(given);
    }
    quantize_batches(in, out, batch, sharing, global);
  }
  if (options.search) search_scales(in, out);
}

void dequantize(const Context& /*context*/, const Matrix& in, const Matrix& out) {
  parallel_for(out.batches, out.rows, out.columns, [&](int64_t batch, int64_t row) {
    const float global = formats::read_global_scale(in, batch);
    for_each_span(batch, row, out.columns, [&](const Span& span) {
      float values[kSpanColumns];
      read_span(in, span, values);
      for (int i = 0; i < span.columns; ++i) values[i] *= global;
      write_span(out, span, values);
    });
  });
}

}  // namespace narrowmm::cpu
