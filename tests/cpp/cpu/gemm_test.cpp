// The CPU backend's GEMM against sums in double.
#include <gtest/gtest.h>
#include <omp.h>

#include <climits>
#include <cmath>

#include "cpu/backend.h"
#include "numerics/formats/format_list.h"
#include "support/matrices.h"

namespace narrowmm::testing {
namespace {

void run(const GemmArgs& args) {
  std::vector<uint8_t> scratch(cpu::gemm_workspace_bytes({}, args) + 1, 0xFF);
  cpu::gemm({}, args, {scratch.data() + 1, std::ssize(scratch) - 1});
}

float product(const Matrix& x, const Matrix& weights) {
  const Owned out(Format::kFp32, {});
  run({.x = x, .up = {weights}, .out = out});
  return value_at(out, 0, 0, 0);
}

Owned ones(int64_t columns) { return matrix_of({1, 1, columns}, std::vector<float>(columns, 1)); }

TEST(CpuGemm, EveryFormatAsBothOperands) {
  for (const Format format : all_formats()) {
    SCOPED_TRACE(name_of(format));
    const Owned x = random_matrix(format, {2, 4, 546}, 1);
    const Owned weights = random_matrix(format, {2, 7, 546}, 2, {.column_phase = 6});
    const Owned out(Format::kFp32, {2, 4, 7});
    run({.x = x, .up = {weights}, .out = out});
    for (int i = 0; i < 2 * 4 * 7; ++i) {
      const int batch = i / 28;
      ASSERT_NEAR(value_at(out, batch, i / 7 % 4, i % 7),
                  dot(x, batch, i / 7 % 4, weights, batch, i % 7), 1e-5);
    }
  }
}

TEST(CpuGemm, BitsDependOnNeitherLayoutNorBatchNorThreads) {
  const Owned x = random_matrix(Format::kBf16, {1, 50, 1120}, 3);
  const Owned weights = random_matrix(Format::kMxfp4, {1, 96, 1120}, 4);
  const Owned expected(Format::kFp32, {1, 50, 96});
  run({.x = x, .up = {weights}, .out = expected});
  EXPECT_NEAR(value_at(expected, 0, 49, 95), dot(x, 0, 49, weights, 0, 95), 1e-5);

  const int threads = omp_get_max_threads();
  int rows = 0;
  for (const Layout layout :
       {Layout::kPacked16, Layout::kPacked8, Layout::kColumnMajor, Layout::kBlockMajor}) {
    omp_set_num_threads(++rows);
    Matrix few = x;
    few.rows = rows;
    const Owned out(Format::kFp32, {1, rows, 96});
    run({.x = few, .up = {converted(weights, {layout, ScaleLayout::k128x4, 32})}, .out = out});
    EXPECT_TRUE(std::equal(out.bytes.begin(), out.bytes.end(), expected.bytes.begin())) << rows;
  }
  omp_set_num_threads(threads);
}

// Token t is t + 1 and batch b's weight is 10^b, so an output names both. -1 is an unwritten row.
std::vector<float> outputs(const Batches& batches, int64_t rows) {
  const Owned out = matrix_of({1, rows, 1}, std::vector<float>(rows, -1));
  run({.x = matrix_of({1, 7, 1}, {1, 2, 3, 4, 5, 6, 7}),
       .up = {matrix_of({3, 1, 1}, {1, 10, 100})},
       .batches = batches,
       .out = out});
  return values_of(out);
}

TEST(CpuGemm, TileTableExample) {
  const int32_t tile_batch[] = {0, 0, 2, INT_MAX};
  const int32_t tile_limit[] = {4, 5, 10, INT_MAX};
  const int32_t route[] = {0, 1, 2, 3, 4, INT_MAX, -5, 99, 1, 3, 99, 99, 99, 99, 99, 99};
  const int32_t counts[] = {5, 0, 2};
  const int32_t live = 3;
  const std::vector<float> expected{1, 2, 3, 4, 5, -1, -1, -1, 200, 400, -1, -1, -1, -1, -1, -1};
  EXPECT_EQ(outputs({.kind = BatchKind::kTiles,
                     .tile_batch = tile_batch,
                     .tile_limit = tile_limit,
                     .live_tiles = &live,
                     .tile_rows = 4,
                     .max_tiles = 4,
                     .route = route},
                    16),
            expected);
  EXPECT_EQ(
      outputs({.kind = BatchKind::kRagged, .host_rows = counts, .row_alignment = 4, .route = route},
              16),
      expected);
}

TEST(CpuGemm, SharedTokensAndSpareRows) {
  const int32_t counts[] = {1, 3, 0};
  EXPECT_EQ(outputs({.kind = BatchKind::kRagged,
                     .rows = counts,
                     .row_alignment = 2,
                     .shared_x = true,
                     .zero_spare_rows = true},
                    7),
            (std::vector<float>{1, 0, 10, 20, 30, 0, 0}));
}

TEST(CpuGemm, WildCountsTablesAndRoutesStayInside) {
  const int32_t counts[] = {INT_MIN, INT_MAX, INT_MAX};
  const int32_t route[] = {6, 7, -1};
  EXPECT_EQ(outputs({.kind = BatchKind::kRagged, .rows = counts, .route = route}, 3),
            (std::vector<float>{70, 0, 0}));
  const int32_t tile_batch[] = {3, 1, 2};
  const int32_t tile_limit[] = {2, INT_MIN, INT_MAX};
  const int32_t live = INT_MAX;
  EXPECT_EQ(outputs({.kind = BatchKind::kTiles,
                     .tile_batch = tile_batch,
                     .tile_limit = tile_limit,
                     .live_tiles = &live,
                     .tile_rows = 2,
                     .max_tiles = 3},
                    5),
            (std::vector<float>{-1, -1, -1, -1, 500}));
}

float activation_of(const Activation& activation, float gate, float up) {
  const Owned out(Format::kFp32, {});
  run({.x = ones(1),
       .up = {matrix_of({}, {up})},
       .gate = {matrix_of({}, {gate})},
       .activation = activation,
       .out = out});
  return value_at(out, 0, 0, 0);
}

TEST(CpuGemm, ActivationExamples) {
  using enum ActivationKind;
  const Activation clamped{kSwiglu, {1.702F}, {1}, {7}};
  EXPECT_NEAR(activation_of(clamped, 1, 2), 2.53739, 5e-6);
  EXPECT_NEAR(activation_of(clamped, 9, -8), -41.9997, 5e-5);
  EXPECT_TRUE(std::isnan(activation_of(clamped, NAN, 1)));
  EXPECT_TRUE(std::isnan(activation_of(clamped, 1, NAN)));
  EXPECT_NEAR(activation_of({kSwiglu, {1}, {0}, {10}}, -20, 20), -4.122e-7, 1e-10);
  EXPECT_NEAR(activation_of({.kind = kSwiglu, .limit = {4}, .input_scale = {0.25}}, 9, 1), 0.731059,
              1e-6);
  EXPECT_NEAR(activation_of({kGeglu}, 1, 2), 1.682689, 1e-6);
  EXPECT_NEAR(activation_of({kGegluTanh}, 1, 2), 1.682384, 1e-6);
  EXPECT_NEAR(activation_of({kGelu}, 0, -1), -0.158655, 1e-6);
  EXPECT_NEAR(activation_of({kGeluTanh}, 0, -1), -0.158808, 1e-6);
  EXPECT_EQ(activation_of({.kind = kRelu2, .input_scale = {2}}, 0, 1.5), 9);
  EXPECT_EQ(activation_of({kRelu2}, 0, -3), 0);
}

TEST(CpuGemm, VectorsFollowStoredRows) {
  const Owned x = random_matrix(Format::kBf16, {1, 2, 32}, 5);
  const Owned stacked = random_matrix(Format::kNvfp4, {2, 32, 32}, 6, {.shuffle = 32});
  const Owned bias = random_matrix(Format::kBf16, {1, 2, 32}, 7);
  const Owned channel_scale = random_matrix(Format::kFp32, {1, 1, 32}, 8);
  const float token_scales[] = {2, -3};
  const float output_scales[] = {0.5, 4};
  Projection odd_rows{stacked, {bias.data, Format::kBf16, 32}, {channel_scale.data}};
  odd_rows.weights.rows = 16;
  odd_rows.weights.row_map = {1, 2, 32};
  const Owned out(Format::kFp32, {2, 2, 16});
  run({.x = x,
       .up = odd_rows,
       .token_scale = {token_scales},
       .output_scale = {.values = output_scales},
       .out = out});
  for (int i = 0; i < 64; ++i) {
    const int batch = i / 32;
    const int token = i / 16 % 2;
    const int row = i % 16 * 2 + 1;
    const int stored = row % 4 * 8 + row / 4;
    const double sum = dot(x, 0, token, stacked, batch, row) * token_scales[token] *
                           value_at(channel_scale, 0, 0, stored) +
                       value_at(bias, 0, batch, stored);
    ASSERT_NEAR(value_at(out, batch, token, i % 16), sum * output_scales[batch], 1e-5);
  }
}

TEST(CpuGemm, QuantizedOutputIsTheQuantizedFp32Result) {
  const Owned x = random_matrix(Format::kBf16, {2, 3, 16}, 9);
  const Owned weights = random_matrix(Format::kBf16, {2, 160, 16}, 10);
  const Owned exact(Format::kFp32, {2, 3, 160});
  run({.x = x, .up = {weights}, .out = exact});
  for (const Format format : all_formats()) {
    const Owned out = quantized(exact, format);
    cpu::quantize({}, exact, out, {.measure_global_scale = false});
    const std::vector<float> expected = values_of(out);
    cpu::quantize({}, matrix_of({2, 3, 160}, {}), out, {.measure_global_scale = false});
    run({.x = x, .up = {weights}, .out = out});
    EXPECT_EQ(values_of(out), expected) << name_of(format);
  }
}

TEST(CpuGemm, MaskedRowsAreNotWritten) {
  const int32_t counts[] = {1, -4};
  const Owned out(Format::kMxfp8, {2, 2, 1});
  run({.x = matrix_of({2, 2, 1}, {3, NAN, NAN, NAN}),
       .up = {matrix_of({2, 1, 1}, {2, 2})},
       .batches = {BatchKind::kMasked, counts},
       .out = out});
  EXPECT_EQ(value_at(out, 0, 0, 0), 6);
  EXPECT_EQ(head(out.bytes, 4), (std::vector{0x7C, 0xFF, 0xFF, 0xFF}));
}

TEST(CpuGemm, SmallestMxScaleIsNotZero) {
  Owned weights(Format::kMxfp4, {1, 1, 128});
  weights.bytes.assign(64, 0x22);
  weights.scale_bytes.assign(4, 0);
  const Owned x = matrix_of({1, 1, 128}, std::vector<float>(128, 0x1p100F));
  EXPECT_EQ(product(x, weights), 0x1p-20F);
  EXPECT_EQ(product(x, converted(weights, {Layout::kPacked16})), 0x1p-20F);
}

TEST(CpuGemm, ShardsAndPartialGroupsTakeTheRightScales) {
  float scales[] = {1, 2, 4};
  Owned shard(Format::kFp8Block, {1, 1, 192});
  shard.bytes.assign(192, 0x38);
  shard.scales = scales;
  EXPECT_EQ(product(ones(192), shard), 256);
  shard.scales = scales + 1;
  shard.column_phase = 64;
  EXPECT_EQ(product(ones(192), shard), 640);

  Owned int4(Format::kInt4, {1, 1, 192}, {.group_size = 128});
  int4.bytes.assign(96, 0x11);
  int4.scale_bytes.assign({0x80, 0x3F, 0x00, 0x40});
  EXPECT_EQ(product(ones(192), int4), 256);
}

}  // namespace
}  // namespace narrowmm::testing
