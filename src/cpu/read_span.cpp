#include <array>

#include "cpu/simd.h"
#include "cpu/spans.h"
#include "numerics/addressing.h"
#include "numerics/formats/format_list.h"

namespace narrowmm::cpu {
namespace {

template <class Type>
const std::array<float, 256> kDecoded = [] {
  std::array<float, 256> table{};
  for (uint32_t code = 0; code < 1U << Type::kBits; ++code) table[code] = Type::decode(code);
  return table;
}();

template <class Scale>
float decode_scale(uint32_t code) {
  if constexpr (Scale::kBits == 8) {
    return kDecoded<Scale>[code];
  } else {
    return Scale::decode(code);
  }
}

template <class F>
struct NibbleDecoder {
  // Lane i takes the code at bit shifts[i] of words[i].
  Floats operator()(Words words, Words shifts, uint32_t zero_point) const {
    Floats values = look_up(table, words >> shifts);
    if constexpr (F::kHasZeroPoints) values -= F::decode_zero_point(zero_point);
    return values;
  }

  Floats table[2] = {load_unaligned<Floats>(&kDecoded<typename F::Element>[0]),
                     load_unaligned<Floats>(&kDecoded<typename F::Element>[kLanes])};
};

// Decodes codes `first` to `end` of an array, which share a scale.
template <class F>
void decode_run(const uint8_t* codes, int64_t first, int64_t end, float scale, uint32_t zero_point,
                float* __restrict values) {
  if constexpr (F::kBits == 4) {
    const NibbleDecoder<F> decode;
    for (; first % 2 == 0 && first + kLanes <= end; first += kLanes, values += kLanes) {
      const Words words = Words{} + load_unaligned<uint32_t>(codes + (first >> 1));
      store_unaligned(values,
                      decode(words, Words{0, 4, 8, 12, 16, 20, 24, 28}, zero_point) * scale);
    }
  }
  for (int64_t i = first; i < end; ++i) {
    *values++ =
        formats::unscaled<F>(formats::load_code<typename F::Element>(codes, i), zero_point) * scale;
  }
}

// Decodes a span whose codes are adjacent in an array, after `skipped` others.
template <class F>
void decode_span(const Matrix& matrix, const Span& span, const uint8_t* codes, int64_t skipped,
                 float* __restrict values) {
  if constexpr (F::kHasScales) {
    const int group = formats::group_size<F>(matrix);
    const int64_t scale_row = formats::scale_row_of<F>(matrix, span.row);
    int64_t scale_column = formats::scale_column_of<F>(matrix, span.first_column);
    int64_t group_end = (scale_column + 1) * group - matrix.column_phase - span.first_column;
    for (int64_t first = 0; first < span.columns; first = group_end, group_end += group) {
      const int64_t offset = formats::scale_offset(matrix, span.batch, scale_row, scale_column++);
      const uint32_t scale = formats::load_code<typename F::Scale>(matrix.scales, offset);
      const auto zero_point =
          static_cast<uint8_t>(F::kHasZeroPoints ? matrix.zero_points[offset] : 0);
      decode_run<F>(codes, skipped + first, skipped + std::min<int64_t>(group_end, span.columns),
                    decode_scale<typename F::Scale>(scale), zero_point, values + first);
    }
  } else {
    decode_run<F>(codes, skipped, skipped + span.columns, 1.0F, 0, values);
  }
}

// Makes the scattered codes of a span adjacent. A constant layout lets the addressing fold, and
// formats with one type of code share an instance.
template <class F, Layout kLayout>
[[gnu::noinline, gnu::flatten]] void gather_codes(Matrix matrix, Span span,
                                                  typename F::Element::Storage* __restrict codes) {
  matrix.layout = kLayout;
  for (int i = 0; i < span.columns; ++i) {
    const uint32_t code =
        formats::read_code<F>(matrix, span.batch, span.row, span.first_column + i);
    if constexpr (F::kBits == 4) {
      codes[i / 2] = static_cast<uint8_t>(i % 2 == 0 ? code : codes[i / 2] | code << 4);
    } else {
      formats::store_code<typename F::Element>(codes, i, code);
    }
  }
}

template <class F>
void read_unpacked(const Matrix& matrix, const Span& span, float* values) {
  constexpr int kBlockColumns = formats::kBlockMajorBytes * 8 / F::kBits;
  typename F::Element::Storage gathered[kSpanColumns];
  Span piece = span;
  for (int done = 0; done < span.columns; done += piece.columns) {
    piece.first_column = span.first_column + done;
    piece.columns = std::min(span.columns - done, kSpanColumns);
    if (matrix.layout == Layout::kBlockMajor) {
      const auto within = static_cast<int>(piece.first_column % kBlockColumns);
      piece.columns = std::min(piece.columns, kBlockColumns - within);
    }
    const void* base = gathered;
    int64_t offset_bits = 0;
    if (matrix.layout == Layout::kColumnMajor) {
      gather_codes<formats::Trait<typename F::Element>, Layout::kColumnMajor>(matrix, piece,
                                                                              gathered);
    } else if (matrix.layout == Layout::kSparse) {
      gather_codes<formats::Trait<typename F::Element>, Layout::kSparse>(matrix, piece, gathered);
    } else {
      base = matrix.data;
      offset_bits =
          formats::code_offset_bits(matrix, F::kBits, span.batch, span.row, piece.first_column);
    }
    decode_span<F>(matrix, piece, static_cast<const uint8_t*>(base) + offset_bits / 8,
                   offset_bits % 8 / F::kBits, values + done);
  }
}

// One row's 64 positions of a chunk, whose eight words fill a vector.
template <class F, Layout kLayout>
void decode_chunk(const formats::PackedRow<F>& row, int64_t chunk, float* __restrict values) {
  constexpr int kScales = formats::PackedRow<F>::kScalesPerChunk;
  const uint32_t* stored_words = row.word(2 * chunk, 0);
  uint32_t codes[kLanes];
#pragma omp simd
  for (int i = 0; i < kLanes; ++i) codes[i] = F::unpack_word(stored_words[i], kLayout);
  const auto words = load_unaligned<Words>(codes);

  uint32_t scales[kScales];
  uint32_t zero_points[kScales];
  for (int i = 0; i < kScales; ++i) {
    scales[i] = row.scale_code(kScales * chunk + i, kLayout);
    zero_points[i] = row.zero_point_code(kScales * chunk + i);
  }

  const NibbleDecoder<F> decode;
#pragma GCC unroll 8
  for (int first = 0; first < packed::kChunkColumns; first += kLanes) {
    Words sources{};
    Words shifts{};
#pragma GCC unroll 8
    for (int i = 0; i < kLanes; ++i) {
      const formats::WeightPlace place = formats::place_of_column(kLayout, (first + i) % 32);
      sources[i] = packed::word_offset(0, place.lane, first / 32) / 4;
      shifts[i] = 4 * place.weight;
    }
    const float scale = decode_scale<typename F::Scale>(scales[first / F::kGroupSize]);
    const uint32_t zero_point = zero_points[first / F::kGroupSize];
    store_unaligned(values + first, decode(permute(words, sources), shifts, zero_point) * scale);
  }
}

template <class F, Layout kLayout>
void read_packed(const Matrix& matrix, const Span& span, float* values) {
  constexpr int kChunk = packed::kChunkColumns;
  const formats::PackedRow<F> row(matrix, span.batch,
                                  formats::stored_row(matrix.row_map, span.row));
  const int64_t first = span.first_column + packed::leading_columns(matrix.column_phase);
  const int64_t end = first + span.columns;
  for (int64_t start = first / kChunk * kChunk; start < end; start += kChunk) {
    float edge[kChunk];
    const bool is_whole = start >= first && start + kChunk <= end;
    decode_chunk<F, kLayout>(row, start / kChunk, is_whole ? values + (start - first) : edge);
    if (is_whole) continue;
    const int64_t from = std::max(start, first);
    std::copy(edge + (from - start), edge + std::min<int64_t>(kChunk, end - start),
              values + (from - first));
  }
}

template <class F>
void read_in_format(const Matrix& matrix, const Span& span, float* values) {
  if constexpr (F::kPackedScaleBytes != 0) {
    if (matrix.layout == Layout::kPacked16) {
      return vectorized([&] { read_packed<F, Layout::kPacked16>(matrix, span, values); });
    }
  }
  if constexpr (F::kHasPacked8) {
    if (matrix.layout == Layout::kPacked8) {
      return vectorized([&] { read_packed<F, Layout::kPacked8>(matrix, span, values); });
    }
  }
  vectorized([&] { read_unpacked<F>(matrix, span, values); });
}

}  // namespace

void read_span(const Matrix& matrix, const Span& span, float* values) {
  formats::visit_format(matrix.format,
                        [&]<class F>(F) { read_in_format<F>(matrix, span, values); });
}

}  // namespace narrowmm::cpu
