// Addressing, conversion between layouts, and the packed layout bit by bit.
#include <gtest/gtest.h>

#include <cmath>
#include <cstring>

#include "cpu/backend.h"
#include "narrowmm/quantize.h"
#include "numerics/addressing.h"
#include "numerics/formats/format_list.h"
#include "support/matrices.h"

namespace narrowmm::testing {
namespace {

using formats::Int4;
using formats::Mxfp4;

TEST(Addressing, ScaleExamples) {
  const auto offset_and_size = [](ScaleLayout layout) {
    const Owned matrix(Format::kMxfp4, {1, 200, 6 * 32}, {.scale_layout = layout});
    return std::vector{formats::scale_offset(matrix, 0, 165, 5), matrix.scale_batch_stride};
  };
  EXPECT_EQ(offset_and_size(ScaleLayout::kLinear), (std::vector<int64_t>{995, 1200}));
  EXPECT_EQ(offset_and_size(ScaleLayout::k128x4), (std::vector<int64_t>{1621, 2048}));
  EXPECT_EQ(offset_and_size(ScaleLayout::k8x4), (std::vector<int64_t>{1333, 1600}));
}

TEST(Addressing, WeightExamples) {
  const auto offset = [](Layout layout) {
    return formats::code_offset_bits(Owned(Format::kFp8, {1, 256, 512}, {layout}), 8, 0, 5, 300) /
           8;
  };
  EXPECT_EQ(offset(Layout::kRowMajor), 2860);
  EXPECT_EQ(offset(Layout::kColumnMajor), 76805);
  EXPECT_EQ(offset(Layout::kBlockMajor), 66220);
}

TEST(Addressing, InterleavedAndShuffledExample) {
  const int stacked[] = {0, 2, 4, 6, 8, 10, 12, 14, 128, 130};
  for (int stored = 0; stored < 10; ++stored) {
    EXPECT_EQ(formats::stored_row({stacked[stored] / 128, 2, 32}, stacked[stored] % 128), stored);
  }
  for (int stored = 0; stored < 16; ++stored) {
    EXPECT_EQ(formats::stored_row({0, 1, 16}, 16 + stored % 8 * 2 + stored / 8), 16 + stored);
  }
}

TEST(Convert, ExpandsSparseExamples) {
  uint8_t metadata = 0x8D;
  Owned single(Format::kFp8, {1, 1, 8}, {Layout::kSparse});
  single.bytes.assign({1, 2, 3, 4});
  single.metadata = &metadata;
  EXPECT_EQ(converted(single, {}).bytes, (std::vector<uint8_t>{0, 1, 0, 2, 3, 0, 4, 0}));

  Owned pairs(Format::kNvfp4, {1, 1, 16}, {Layout::kSparse});
  pairs.bytes.assign({0x21, 0x43, 0x65, 0x17});
  pairs.metadata = &metadata;
  EXPECT_EQ(converted(pairs, {}).bytes, (std::vector<uint8_t>{0, 0x21, 0, 0x43, 0x65, 0, 0x17, 0}));
}

TEST(Dequantize, SparseEqualsItsExpansion) {
  const uint8_t pairs[] = {0x4, 0x8, 0x9, 0xC, 0xD, 0xE};
  std::vector<uint8_t> metadata(2 * 3 * 640 / 8);
  for (size_t i = 0; i < metadata.size(); ++i) metadata[i] = pairs[i % 6] | pairs[i / 7 % 6] << 4;
  for (const Format format : all_formats()) {
    const Owned dense = random_matrix(format, {2, 3, 640}, 8);
    Owned sparse(format, {2, 3, 640}, {Layout::kSparse});
    std::copy_n(dense.bytes.begin(), sparse.bytes.size(), sparse.bytes.begin());
    sparse.scales = dense.scales;
    sparse.metadata = metadata.data();
    const Owned decoded(Format::kFp32, {2, 3, 640});
    cpu::dequantize({}, sparse, decoded);
    EXPECT_EQ(values_of(decoded), values_of(converted(sparse, {}))) << name_of(format);
  }
}

void expect_round_trip(const Owned& source, Storage storage) {
  const Owned other = converted(source, storage);
  const std::vector<float> values = values_of(source);
  ASSERT_EQ(values_of(other), values);
  const Owned decoded(Format::kFp32, {source.batches, source.rows, source.columns});
  cpu::dequantize({}, other, decoded);
  ASSERT_EQ(std::memcmp(decoded.data, values.data(), decoded.bytes.size()), 0);
  const Owned back = converted(other, {});
  ASSERT_EQ(back.bytes, source.bytes);
  ASSERT_EQ(back.scale_bytes, source.scale_bytes);
}

TEST(Convert, EveryLayoutIsLossless) {
  for (const Format format : all_formats()) {
    SCOPED_TRACE(name_of(format));
    const Owned source = random_matrix(format, {2, 32, 288}, 3);
    const bool tiles = formats::format_info(format).scale_bytes == 1;
    expect_round_trip(source, {});
    expect_round_trip(source,
                      {Layout::kColumnMajor, tiles ? ScaleLayout::k8x4 : ScaleLayout{}, 16});
    expect_round_trip(source,
                      {Layout::kBlockMajor, tiles ? ScaleLayout::k128x4 : ScaleLayout{}, 32});
  }
}

TEST(Convert, TiledScalesArePaddedWithZeros) {
  const Owned ones = matrix_of({1, 3, 160}, std::vector<float>(480, 1));
  const Storage tiled{.scale_layout = ScaleLayout::k128x4};
  const Owned direct = quantized(ones, Format::kMxfp4, tiled);
  EXPECT_EQ(std::count(direct.scale_bytes.begin(), direct.scale_bytes.end(), 0), 128 * 8 - 3 * 5);
  EXPECT_EQ(converted(quantized(ones, Format::kMxfp4), tiled).scale_bytes, direct.scale_bytes);
}

TEST(Pack, IsLosslessForAnyShapeAndPhase) {
  for (const int phase : {0, 7, 8}) {
    SCOPED_TRACE(phase);
    const Shape shape{2, 35, 150};
    for (const Format format : {Format::kMxfp4, Format::kNvfp4, Format::kInt4}) {
      expect_round_trip(random_matrix(format, shape, 4, {.column_phase = phase}),
                        {Layout::kPacked16});
    }
    expect_round_trip(random_matrix(Format::kMxfp4, shape, 5, {.column_phase = phase}),
                      {Layout::kPacked8});
    expect_round_trip(
        random_matrix(Format::kInt4, shape, 6, {.group_size = 128, .column_phase = 96 + phase}),
        {Layout::kPacked16});
  }
}

TEST(Pack, WordsHaveTheKernelsBitOrder) {
  const int signs[] = {15, 31, 18, 2, 21, 5, 3, 19};
  const uint32_t fives[] = {5 << 6, 5 << 9, 5 << 12, 1 << 1 | 1 << 4};
  for (int i = 0; i < 8; ++i) {
    const int half = i % 2 * 16;
    EXPECT_EQ(Mxfp4::pack_word(0xDU << 4 * i, Layout::kPacked16),
              1U << signs[i] | fives[i / 2] << half);
    EXPECT_EQ(Mxfp4::pack_word(0xDU << 4 * i, Layout::kPacked8),
              5U << 4 * i | 1U << (8 * (i % 4) + (i < 4 ? 7 : 3)));
    EXPECT_EQ(Int4::pack_word(0xDU << 4 * i, Layout::kPacked16),
              0x88888888U ^ (0xDU << (half + i / 2 * 4)));
  }
}

// The multiplication that moves the last pair must carry into no bit of either half.
TEST(Pack, EveryLastPairSurvivesItsNeighbours) {
  for (uint32_t last = 0; last < 256; ++last) {
    for (const uint32_t others : {0U, 0xFFFFFFU}) {
      const uint32_t codes = last << 24 | others;
      EXPECT_EQ(Mxfp4::unpack_word(Mxfp4::pack_word(codes, Layout::kPacked16), Layout::kPacked16),
                codes);
    }
  }
}

TEST(Pack, EveryMxfp4ScaleSurvivesEveryExponent) {
  for (const Layout layout : {Layout::kPacked16, Layout::kPacked8}) {
    for (uint32_t exponent = 0; exponent < 256; ++exponent) {
      for (uint32_t scale = 0; scale < (exponent == 255 ? 256 : 255); ++scale) {
        const uint32_t stored = Mxfp4::pack_scale(scale, exponent, layout);
        ASSERT_LT(stored, 256U);
        ASSERT_EQ(Mxfp4::unpack_scale(stored, exponent, layout), scale);
      }
    }
  }
}

TEST(Pack, Mxfp4ScalesAreRelativeToTheLargestWithValues) {
  Owned source(Format::kMxfp4, {1, 1, 128});
  std::fill_n(source.bytes.begin() + 48, 16, 0x80);  // the last block is all +-0
  source.scale_bytes.assign({130, 119, 128, 200});
  const auto scales_and_exponent = [&](Layout layout) {
    const std::vector<uint8_t> bytes = converted(source, {layout}).bytes;
    return std::vector<int>{bytes[1024], bytes[1025], bytes[2112], bytes[2113], bytes[2176]};
  };
  EXPECT_EQ(scales_and_exponent(Layout::kPacked16), (std::vector{254, 243, 252, 69, 130}));
  EXPECT_EQ(scales_and_exponent(Layout::kPacked8), (std::vector{11, 0, 9, 81, 130}));
  EXPECT_TRUE(cpu::fits_packed8({}, source));

  source.scale_bytes[1] = 118;
  EXPECT_FALSE(cpu::fits_packed8({}, source));
  EXPECT_EQ(scales_and_exponent(Layout::kPacked8), (std::vector{130, 118, 128, 200, 255}));
  const Owned out(Format::kFp32, {});
  cpu::gemm(
      {},
      {.x = matrix_of({1, 1, 128}, {1}), .up = {converted(source, {Layout::kPacked8})}, .out = out},
      {});
  EXPECT_TRUE(std::isnan(value_at(out, 0, 0, 0)));

  source.scale_bytes[3] = 255;
  EXPECT_EQ(scales_and_exponent(Layout::kPacked16), (std::vector{130, 118, 128, 255, 255}));
}

TEST(Pack, MarksARowThatFp16CannotHold) {
  Owned source(Format::kMxfp4, {1, 3, 64});
  source.scale_bytes.assign({130, 106, 130, 105, 130, 0});
  std::fill_n(source.bytes.begin() + 80, 16, 0x80);  // the last block is all +-0
  const std::vector<uint8_t> bytes = converted(source, {Layout::kPacked16}).bytes;
  const int usual = packed::row_mark(false);
  EXPECT_EQ(std::vector<int>(bytes.end() - 32, bytes.end() - 28),
            (std::vector{usual, usual + 1, usual, usual}));
}

TEST(Pack, RefusesAViewOfAnotherLayoutVersion) {
  const Owned source = random_matrix(Format::kInt4, {1, 3, 64}, 8);
  const Owned stored = converted(source, {Layout::kPacked16});
  const Owned out(Format::kFp32, {1, 3, 64});
  Matrix view = packed_view({}, source, Format::kBf16);
  view.data = stored.data;
  dequantize({}, view, out);
  EXPECT_EQ(values_of(out), values_of(source));
  --view.packed_version;
  EXPECT_THROW(dequantize({}, view, out), std::invalid_argument);
}

TEST(Pack, RefusesARowThatPacked8CannotHold) {
  Owned source(Format::kMxfp4, {1, 1, 64});
  const Owned target(Format::kMxfp4, {1, 1, 64}, {Layout::kPacked8});
  source.scale_bytes.assign({130, 119});
  convert({}, source, target);
  EXPECT_EQ(values_of(target), values_of(source));
  source.scale_bytes[1] = 118;
  EXPECT_THROW(convert({}, source, target), std::invalid_argument);
  EXPECT_EQ(packed_view({}, source, Format::kFp8Row).layout, Layout::kPacked16);
}

TEST(Pack, PaddingIsZeroUnderFiniteScales) {
  for (const Format format : {Format::kMxfp4, Format::kNvfp4, Format::kInt4}) {
    const Owned packed = converted(random_matrix(format, {1, 3, 32}, 7), {Layout::kPacked16});
    Matrix block = packed;
    block.rows = 32;
    block.columns = 64;
    const std::vector<float> values = values_of(block);
    for (size_t i = 0; i < values.size(); ++i) {
      ASSERT_TRUE((i / 64 < 3 && i % 64 < 32) || values[i] == 0) << name_of(format) << " " << i;
    }
  }
}

TEST(Pack, Int4ExponentIsTheLargestFieldAndAtLeast16) {
  const Owned in = matrix_of({1, 3, 32}, {7 * 0x1p-3F});
  static_cast<float*>(in.data)[64] = INFINITY;
  const std::vector<uint8_t> bytes =
      converted(quantized(in, Format::kInt4), {Layout::kPacked16}).bytes;
  EXPECT_EQ(std::vector<int>(&bytes[1152], &bytes[1156]), (std::vector{124, 16, 255, 16}));
}

}  // namespace
}  // namespace narrowmm::testing
