// Element casts and the quantisation rules.
#include <gtest/gtest.h>

#include <cmath>

#include "cpu/backend.h"
#include "numerics/addressing.h"
#include "numerics/formats/format_list.h"
#include "support/matrices.h"

namespace narrowmm::testing {
namespace {

using formats::BFloat16;
using formats::E2M1;
using formats::E4M3;
using formats::E8M0;
using formats::Float16;
using Bytes = std::vector<int>;

Owned example(Format format, float last = 6.5F) {
  return quantized(matrix_of({1, 1, 128}, {0.1F, -1.3F, 2.6F, last}), format);
}

float first_scale(const Owned& matrix) { return *static_cast<const float*>(matrix.scales); }

// Codes 0 to `last` ascend. Checks each, and both sides of each midpoint, with both signs.
template <class Type>
void expect_nearest_even(uint32_t last) {
  const uint32_t sign = 1U << (Type::kBits - 1);
  for (uint32_t code = 0; code < last; ++code) {
    const float low = Type::decode(code);
    const float high = Type::decode(code + 1);
    const float middle = low + (high - low) / 2;
    ASSERT_EQ(Type::decode(code | sign), -low);
    ASSERT_EQ(Type::encode(low), code);
    ASSERT_EQ(Type::encode(std::nextafter(middle, low)), code);
    ASSERT_EQ(Type::encode(-middle), (code + code % 2) | sign);
    ASSERT_EQ(Type::encode(std::nextafter(middle, high)), code + 1);
  }
}

TEST(Elements, CastsRoundToNearestEven) {
  expect_nearest_even<E2M1>(7);
  expect_nearest_even<E4M3>(0x7E);
  expect_nearest_even<Float16>(0x7BFF);
  expect_nearest_even<BFloat16>(0x7F7F);
}

TEST(Elements, E2M1) {
  const float values[] = {0, 0.5, 1, 1.5, 2, 3, 4, 6};
  for (uint32_t code = 0; code < 8; ++code) EXPECT_EQ(E2M1::decode(code), values[code]);
  const float ties[][2] = {{0.25, 0}, {0.75, 1}, {1.25, 1}, {1.75, 2}, {2.5, 2}, {3.5, 4}, {5, 4}};
  for (const auto& tie : ties) EXPECT_EQ(E2M1::decode(E2M1::encode(tie[0])), tie[1]);
  EXPECT_EQ(E2M1::encode(-0.1F), 8U);
  EXPECT_EQ(E2M1::encode(-NAN), 7U);
  EXPECT_EQ(E2M1::encode(-INFINITY), 15U);
}

TEST(Elements, E4M3) {
  EXPECT_EQ(E4M3::decode(0x7E), 448);
  EXPECT_EQ(E4M3::decode(8), 0x1p-6F);
  EXPECT_EQ(E4M3::decode(1), 0x1p-9F);
  EXPECT_TRUE(std::isnan(E4M3::decode(0x7F)) && std::isnan(E4M3::decode(0xFF)));
  EXPECT_EQ(E4M3::encode(0.3F), 0x2AU);
  EXPECT_EQ(E4M3::decode(E4M3::encode(17)), 16);
  EXPECT_EQ(E4M3::decode(E4M3::encode(19)), 20);
  EXPECT_EQ(E4M3::encode(0x1p-10F), 0U);
  EXPECT_EQ(E4M3::encode(470), 0x7EU);
  EXPECT_EQ(E4M3::encode(-INFINITY), 0xFEU);
  EXPECT_EQ(E4M3::encode(-NAN), 0x7FU);
}

TEST(Elements, E8M0) {
  EXPECT_EQ(E8M0::decode(0), 0x1p-127F);
  EXPECT_EQ(E8M0::decode(254), 0x1p127F);
  EXPECT_TRUE(std::isnan(E8M0::decode(255)));
  EXPECT_EQ(E8M0::encode_ratio_up(formats::to_bits(0.3F), 1), 126U);
  EXPECT_EQ(E8M0::encode_ratio_up(0, 6), 0U);
  EXPECT_EQ(E8M0::encode_ratio_up(formats::to_bits(6), 6), 127U);
  EXPECT_EQ(E8M0::encode_ratio_up(formats::to_bits(6) + 1, 6), 128U);
}

TEST(Elements, SixteenBitsOverflowToInfinityAndKeepNan) {
  EXPECT_EQ(Float16::decode(0x3C00), 1);
  EXPECT_EQ(Float16::decode(1), 0x1p-24F);
  EXPECT_EQ(Float16::decode(Float16::encode(65519)), 65504);
  EXPECT_EQ(Float16::decode(Float16::encode(65520)), INFINITY);
  EXPECT_EQ(Float16::decode(Float16::encode(-1e30F)), -INFINITY);
  EXPECT_EQ(BFloat16::decode(BFloat16::encode(formats::kLargestFloat)), INFINITY);
  EXPECT_TRUE(std::isnan(Float16::decode(Float16::encode(NAN))));
  EXPECT_TRUE(std::isnan(BFloat16::decode(BFloat16::encode(formats::from_bits(0x7F800001)))));
}

TEST(Arithmetic, ExponentialIsWithinTwoUnits) {
  for (int i = -8700; i < 8800; ++i) {
    const float x = static_cast<float>(i) * 0.01003F;
    ASSERT_NEAR(formats::exponential(x) / std::exp(double{x}), 1, 0x1p-23) << x;
  }
  EXPECT_EQ(formats::exponential(-INFINITY), 0);
  EXPECT_EQ(formats::exponential(INFINITY), INFINITY);
  EXPECT_EQ(formats::sigmoid(0), 0.5F);
  EXPECT_EQ(formats::sigmoid(-INFINITY), 0);
}

TEST(Quantize, Fp8Examples) {
  for (const Format format :
       {Format::kFp8, Format::kFp8Row, Format::kFp8Group, Format::kFp8Block}) {
    const Owned q = example(format);
    EXPECT_EQ(head(q.bytes, 4), (Bytes{0x4E, 0xEB, 0x73, 0x7E})) << name_of(format);
    EXPECT_EQ(format == Format::kFp8 ? *q.global_scale : first_scale(q), 0.014508928F);
  }
  EXPECT_EQ(first_scale(quantized(matrix_of({1, 1, 128}, {}), Format::kFp8Group)), 1e-4F / 448);
}

TEST(Quantize, GivenPowerOfTwoScale) {
  Owned q(Format::kFp8, {1, 1, 4});
  *q.global_scale = 0x1p-6F;
  cpu::quantize({}, matrix_of({1, 1, 4}, {0.1F, -1.3F, 2.6F, 6.5F}), q, {false});
  EXPECT_EQ(head(q.bytes, 4), (Bytes{0x4D, 0xEA, 0x72, 0x7D}));
}

TEST(Quantize, Nvfp4Example) {
  const Owned in = matrix_of({1, 2, 16}, {0.1F, -1.3F, 2.6F, 6.5F});
  static_cast<float*>(in.data)[16] = 10;
  const Owned q = quantized(in, Format::kNvfp4);
  EXPECT_FLOAT_EQ(1 / *q.global_scale, 268.8F);
  EXPECT_EQ(q.scale_bytes[0], 0x79);
  EXPECT_EQ(head(q.bytes, 2), (Bytes{0xA0, 0x74}));
  const float expected[] = {0, -1.0714F, 2.1429F, 6.4286F};
  for (int i = 0; i < 4; ++i) EXPECT_NEAR(value_at(q, 0, 0, i), expected[i], 5e-5);

  Owned given(Format::kNvfp4, {1, 2, 16});
  *given.global_scale = 268.8F;
  cpu::quantize({}, in, given, {.measure_global_scale = false, .global_scale_encodes = true});
  EXPECT_EQ(given.bytes, q.bytes);
  EXPECT_EQ(given.scale_bytes, q.scale_bytes);
}

TEST(Quantize, MxExamplesRoundUp) {
  const Owned fp4 = example(Format::kMxfp4);
  EXPECT_EQ(head(fp4.scale_bytes, 2), (Bytes{128, 0}));
  EXPECT_EQ(head(fp4.bytes, 2), (Bytes{0x90, 0x53}));
  const Owned fp8 = example(Format::kMxfp8, 7.5F);
  EXPECT_EQ(head(fp8.scale_bytes, 2), (Bytes{122, 0}));
  EXPECT_EQ(head(fp8.bytes, 4), (Bytes{0x45, 0xE2, 0x6A, 0x77}));
}

TEST(Dequantize, MxExamplesOfTheFloorRule) {
  Owned fp4(Format::kMxfp4, {1, 1, 4});
  fp4.bytes.assign({0xB0, 0x75});
  fp4.scale_bytes[0] = 127;
  EXPECT_EQ(values_of(fp4), (std::vector<float>{0, -1.5, 3, 6}));
  Owned fp8(Format::kMxfp8, {1, 1, 4});
  fp8.bytes.assign({0x4D, 0xEA, 0x72, 0x7E});
  fp8.scale_bytes[0] = 121;
  EXPECT_EQ(value_at(fp8, 0, 0, 3), 7);
}

TEST(Quantize, Int4Example) {
  const Owned q = example(Format::kInt4);
  EXPECT_EQ(formats::load_plain(q.scales, Format::kBf16, 0), 0.9296875F);
  EXPECT_EQ(head(q.bytes, 2), (Bytes{0xF0, 0x73}));
  EXPECT_EQ(value_at(quantized(matrix_of({1, 1, 32}, {-8, 1}), Format::kInt4), 0, 0, 0), -8);
}

TEST(Quantize, ZerosAndOnesComeBack) {
  for (const Format format : all_formats()) {
    const Owned q = quantized(matrix_of({2, 2, 128}, std::vector<float>(128, 1)), format);
    const std::vector<float> values = values_of(q);
    for (size_t i = 0; i < values.size(); ++i) {
      ASSERT_NEAR(values[i], i < 128 ? 1 : 0, i < 128 ? 0x1p-8 : 0) << name_of(format);
    }
  }
}

TEST(Quantize, BadValueSpoilsOnlyItsRow) {
  for (const Format format : all_formats()) {
    for (const float bad : {NAN, INFINITY}) {
      SCOPED_TRACE(name_of(format));
      const Owned in = random_matrix(Format::kFp32, {1, 2, 128}, 1);
      static_cast<float*>(in.data)[5] = 0;
      const std::vector<float> clean = values_of(quantized(in, format));
      static_cast<float*>(in.data)[5] = bad;
      const std::vector<float> spoiled = values_of(quantized(in, format));
      EXPECT_FALSE(std::isfinite(spoiled[5]));
      EXPECT_TRUE(std::equal(clean.begin() + 128, clean.end(), spoiled.begin() + 128));
    }
  }
}

// Zeros change no maximum, so a shard under a phase equals the same part of a zero-padded matrix.
TEST(Quantize, PhasesShiftTheBlocks) {
  const Shape shape{1, 5, 700};
  const Owned in = random_matrix(Format::kFp32, shape, 2);
  const Owned padded = matrix_of({1, 130, 711}, {});
  Matrix corner = in;
  corner.row_stride_bytes = padded.row_stride_bytes;
  corner.data = static_cast<float*>(padded.data) + 125 * 711 + 11;
  cpu::convert({}, in, corner);
  for (const Format format : {Format::kFp8Block, Format::kNvfp4, Format::kInt4}) {
    const int row_phase = format == Format::kFp8Block ? 125 : 0;
    const Owned shard = quantized(in, format, {.row_phase = row_phase, .column_phase = 11});
    const Owned whole = quantized(padded, format);
    for (int64_t i = 0; i < shape.rows * 700; ++i) {
      ASSERT_EQ(value_at(shard, 0, i / 700, i % 700),
                value_at(whole, 0, 125 + i / 700, 11 + i % 700))
          << name_of(format);
    }
  }
}

TEST(Quantize, WideScalesSeeTheWholeRow) {
  const Owned in = matrix_of({2, 1, 1500}, {1});
  static_cast<float*>(in.data)[1499] = 448;
  static_cast<float*>(in.data)[1500] = 896;
  EXPECT_EQ(first_scale(quantized(in, Format::kFp8Row)), 1);
  Owned q = quantized(in, Format::kFp8);
  EXPECT_EQ(q.global_scales, (std::vector<float>{1, 2}));
  q.global_scale_stride = 0;
  cpu::quantize({}, in, q, {});
  EXPECT_EQ(q.global_scales[0], 2);
}

}  // namespace
}  // namespace narrowmm::testing
