// The CPU backend's routing, sorting and whole layer.
#include <gtest/gtest.h>

#include <climits>
#include <cmath>

#include "cpu/backend.h"
#include "numerics/formats/format_list.h"
#include "support/matrices.h"

namespace narrowmm::testing {
namespace {

using Ids = std::vector<int32_t>;
using enum RoutingMethod;

void expect_route(const Routing& routing, const std::vector<float>& logits, const Ids& ids,
                  const std::vector<double>& weights = {}) {
  SCOPED_TRACE(static_cast<int>(routing.method));
  Ids found_ids(routing.top_k);
  std::vector<float> found(routing.top_k);
  cpu::route({}, routing, matrix_of({1, 1, std::ssize(logits)}, logits), found_ids.data(),
             found.data());
  EXPECT_EQ(found_ids, ids);
  for (size_t j = 0; j < weights.size(); ++j) EXPECT_NEAR(found[j], weights[j], 6e-5);
}

TEST(CpuRoute, EveryMethodOnTheExample) {
  const std::vector<float> logits{1, 2, 2, -1, 0, 3, -2, 0.5};
  const float bias[8] = {0.3F};
  expect_route({kSoftmax, 2}, logits, {5, 1}, {0.4931, 0.1814});
  expect_route({kRenormalize, 2}, logits, {5, 1}, {0.7311, 0.2689});
  expect_route({kDeepSeekV3, 2, {bias}, 4, 2, 2.5}, logits, {0, 5}, {1.0855, 1.4145});
  expect_route({kLlama4, 1}, logits, {5}, {0.9526});
  expect_route({kRenormalizeNaive, 2}, logits, {5, 1}, {0.7311, 0.2689});
  expect_route({kTopK, 3}, logits, {5, 1, 2}, {3, 2, 2});
  expect_route({kSigmoidRenormalize, 2}, logits, {5, 1}, {0.5196, 0.4804});
  expect_route({kMiniMax2, 2, {bias}, 1, 1, 2.5}, logits, {0, 5}, {1.0855, 1.4145});
  expect_route({kSigmoid, 2}, logits, {5, 1}, {0.9526, 0.8808});
  expect_route({kTopKSigmoid, 2}, logits, {5, 1}, {0.9526, 0.8808});
}

TEST(CpuRoute, TiesGroupsAndNan) {
  expect_route({kTopK, 5}, {NAN, -0.0F, -INFINITY, 0, -NAN}, {1, 3, 2, 0, 4});
  expect_route({kSigmoid, 1}, {30, 40}, {1});
  expect_route({kDeepSeekV3, 2, {}, 3, 1}, {9, -9, 1, 2, 2, 1}, {3, 2});
  expect_route({kDeepSeekV3, 3, {}, 2, 1}, std::vector<float>(6, NAN), {0, 1, 2});
}

TEST(CpuSort, TileTableExample) {
  const int64_t ids[] = {4, -1, 4, 6, 4, 7, 6, 4, 4, (1LL << 32) + 4};
  Ids counts(3), slot_to_row(10), row_to_slot(16), route(16), tile_batch(4), tile_limit(4);
  int32_t live = 0;
  int32_t padded = 0;
  const SortArgs args{5,
                      2,
                      {ids, true},
                      {8, 3, 4},
                      {4, counts.data(), slot_to_row.data(), row_to_slot.data(), route.data(),
                       tile_batch.data(), tile_limit.data(), &live, &padded}};
  std::vector<uint8_t> scratch(cpu::sort_workspace_bytes({}, args), 0xFF);
  cpu::sort_slots({}, args, {scratch.data(), std::ssize(scratch)});
  EXPECT_EQ(counts, (Ids{5, 0, 2}));
  EXPECT_EQ(live, 3);
  EXPECT_EQ(padded, 12);
  EXPECT_EQ(tile_batch, (Ids{0, 0, 2, 0}));
  EXPECT_EQ(tile_limit, (Ids{4, 5, 10, 0}));
  EXPECT_EQ(slot_to_row, (Ids{0, -1, 1, 8, 2, -1, 9, 3, 4, -1}));
  EXPECT_EQ(route, (Ids{0, 1, 2, 3, 4, -1, -1, -1, 1, 3, -1, -1, -1, -1, -1, -1}));
  EXPECT_EQ(row_to_slot, (Ids{0, 2, 4, 7, 8, -1, -1, -1, 3, 6, -1, -1, -1, -1, -1, -1}));
}

TEST(CpuFinalize, SumsInFp32AndSkipsRowsOutside) {
  const int32_t slot_to_row[] = {0, -1, 1, 4, 2};
  const Owned out(Format::kBf16, {});
  cpu::finalize({}, {quantized(matrix_of({1, 4, 2}, {256, 9, 1, 9, -256, 9, NAN}), Format::kBf16),
                     5,
                     slot_to_row,
                     {},
                     out});
  EXPECT_EQ(value_at(out, 0, 0, 0), 1);
}

constexpr int kTokens = 3;
constexpr int kHidden = 64;
constexpr int kInner = 32;

// Two routed experts out of four, and a shared one.
class CpuMoe : public ::testing::Test {
 protected:
  void run() {
    std::vector<uint8_t> scratch(cpu::moe_workspace_bytes({}, args), 0xFF);
    cpu::moe({}, args, {scratch.data(), std::ssize(scratch)});
  }

  // One row as a GEMM sees it.
  Owned rounded(const std::vector<float>& row, const std::optional<PerBatch>& scale, int expert,
                int phase) const {
    Owned plain = quantized(matrix_of({1, 1, std::ssize(row)}, row), Format::kBf16);
    if (!args.act_format) return plain;
    Owned result(*args.act_format, {1, 1, plain.columns}, {.column_phase = phase});
    if (scale) *result.global_scale = scale->values ? scale->values[expert] : scale->value;
    cpu::quantize({}, plain, result, {.measure_global_scale = !scale});
    return result;
  }

  std::vector<double> expert_output(int token, int expert, double input_weight) const {
    std::vector<float> row(kHidden);
    for (int k = 0; k < kHidden; ++k) row[k] = value_at(x, 0, token, k);
    const Owned input = rounded(row, args.input_scale, 0, 0);
    row.resize(kInner);
    for (int i = 0; i < kInner; ++i) {
      const double z = input_weight * dot(input, 0, 0, gate, expert, i);
      row[i] = static_cast<float>(input_weight * dot(input, 0, 0, up, expert, i) * z /
                                  (1 + std::exp(-z)));
    }
    const Owned hidden = rounded(row, args.intermediate_scale, expert, down.column_phase);
    std::vector<double> result(kHidden);
    for (int i = 0; i < kHidden; ++i) {
      result[i] = dot(hidden, 0, 0, down, expert, i) + value_at(bias, 0, expert, i);
    }
    return result;
  }

  // `local` is the local expert that each of `ids` should reach.
  void expect_layer(const Ids& local = {0, 1, -1, -1, 1, 1}) {
    run();
    for (int token = 0; token < kTokens; ++token) {
      std::vector<double> expected = expert_output(token, 2, 1);
      for (int slot = 2 * token; slot < 2 * token + 2; ++slot) {
        if (local[slot] < 0) continue;
        const double weight = weights[slot];
        const auto part = expert_output(token, local[slot], args.scale_on_input ? weight : 1);
        for (int i = 0; i < kHidden; ++i)
          expected[i] += part[i] * (args.scale_on_input ? 1 : weight);
      }
      for (int i = 0; i < kHidden; ++i) ASSERT_NEAR(value_at(out, 0, token, i), expected[i], 1e-4);
    }
  }

  Owned x = random_matrix(Format::kBf16, {1, kTokens, kHidden}, 1);
  Owned gate = random_matrix(Format::kNvfp4, {3, kInner, kHidden}, 2);
  Owned up = random_matrix(Format::kNvfp4, {3, kInner, kHidden}, 3);
  Owned down = random_matrix(Format::kNvfp4, {3, kHidden, kInner}, 4, {.column_phase = 8});
  Owned bias = random_matrix(Format::kFp32, {1, 3, kHidden}, 5);
  Owned out{Format::kFp32, {1, kTokens, kHidden}};
  Ids ids{1, 2, INT_MIN, 3, 2, 2};
  std::vector<float> weights{0.25, 0.75, NAN, NAN, 0.5, -1.5};
  MoeArgs args{.x = x,
               .routing = {.top_k = 2},
               .choices = {ids.data(), false, {weights.data()}},
               .placement = {4, 2, 1, nullptr, 1},
               .gate = {gate},
               .up = {up},
               .down = {down, {bias.data, Format::kFp32, kHidden}},
               .out = out};
};

TEST_F(CpuMoe, SixteenBitTokens) { expect_layer(); }

TEST_F(CpuMoe, EveryActFormat) {
  for (const Format format : all_formats()) {
    const formats::FormatInfo info = formats::format_info(format);
    if (!info.is_quantized() || info.group_rows > 1) continue;
    SCOPED_TRACE(name_of(format));
    args.act_format = format;
    expect_layer();
  }
}

TEST_F(CpuMoe, CalibratedScales) {
  const float per_expert[] = {0.01F, 0.002F, 0.0005F};
  args.input_scale = PerBatch{0.003F};
  args.intermediate_scale = PerBatch{.values = per_expert};
  for (const Format format : {Format::kFp8, Format::kNvfp4}) {
    args.act_format = format;
    expect_layer();
  }
}

TEST_F(CpuMoe, InputThatIsAlreadyQuantized) {
  const Owned tokens = quantized(x, Format::kMxfp8);
  args.x = tokens;
  args.act_format = Format::kMxfp8;
  expect_layer();
}

TEST_F(CpuMoe, ScaleOnInput) {
  args.scale_on_input = true;
  args.act_format = Format::kFp8;
  expect_layer();
}

TEST_F(CpuMoe, ExpertMap) {
  const int32_t map[] = {0, 1, 2, 0};
  args.placement.expert_map = map;
  ids[5] = 4;
  weights[3] = 2;
  expect_layer({1, -1, -1, 0, -1, -1});
}

TEST_F(CpuMoe, LogitsEqualTheirChoicesEvenInPlace) {
  const Owned logits = random_matrix(Format::kBf16, {1, kTokens, 4}, 6);
  cpu::route({}, args.routing, logits, ids.data(), weights.data());
  const Owned from_choices(Format::kBf16, {1, kTokens, kHidden});
  args.out = from_choices;
  run();
  args.choices = {};
  args.logits = logits;
  args.out = x;
  run();
  EXPECT_EQ(values_of(x), values_of(from_choices));
}

TEST_F(CpuMoe, MaskedInput) {
  const int32_t counts[] = {0, INT_MAX, -1};
  args.x.batches = args.out.batches = kTokens;
  args.x.rows = args.out.rows = 1;
  args.x.batch_stride_bytes = x.row_stride_bytes;
  args.out.batch_stride_bytes = out.row_stride_bytes;
  args.masked_rows = counts;
  args.act_format = Format::kNvfp4;
  run();
  const std::vector<double> expected = expert_output(1, 1, 1);
  for (int i = 0; i < kHidden; ++i) {
    ASSERT_NEAR(value_at(out, 0, 1, i), expected[i], 1e-4);
    ASSERT_TRUE(std::isnan(value_at(out, 0, 0, i)) && std::isnan(value_at(out, 0, 2, i)));
  }
}

TEST_F(CpuMoe, RefusesTooLittleWorkspace) {
  std::vector<uint8_t> scratch(cpu::moe_workspace_bytes({}, args) - 1);
  EXPECT_THROW(cpu::moe({}, args, {scratch.data(), std::ssize(scratch)}), std::invalid_argument);
}

}  // namespace
}  // namespace narrowmm::testing
