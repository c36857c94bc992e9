// A backward's launches: its slabs cover the weights once, and stay inside its workspace.
#include "narrowmm/backward.h"

#include <cstring>

#include "cuda/kernels/backward/params.h"
#include "cuda/kernels/gemm/params.h"
#include "fixture.h"

namespace narrowmm {
namespace {

class Backward : public MockTest {
 protected:
  static constexpr int kExperts = 128;
  static constexpr int kWidth = 2880;
  static constexpr int kTokens = 4096;
  static constexpr int kSlots = 4 * kTokens;

  void SetUp() override {
    MockTest::SetUp();
    mock::state().see_params = [this](const mock::Launch& launch, const void* params) {
      const auto keep = [&](const char* name, auto& seen) {
        if (launch.kernel.find(name) == std::string::npos) return;
        std::memcpy(&seen.emplace_back(), params, sizeof(seen.back()));
      };
      keep("transpose_kernel", transposes);
      keep("slab_tiles_kernel", tables);
      keep("gemm_kernel", gemms);
    };
  }
  void TearDown() override { mock::state().see_params = nullptr; }

  static Projection packed_at(int place, int64_t batches, int64_t rows, int64_t columns) {
    Matrix weights =
        packed_view(kH100, describe(Format::kNvfp4, batches, rows, columns), Format::kBf16);
    weights.data = address_at(place);
    return {weights};
  }

  static MoeBackwardArgs layer_backward() {
    const auto by_slot = [](int place) { return view_at(place, Format::kBf16, 1, kSlots, kWidth); };
    return {.layer = {.x = view_at(1, Format::kBf16, 1, kTokens, kWidth),
                      .routing = {.top_k = 4},
                      .choices = {address_at(2)},
                      .placement = {kExperts, kExperts},
                      .gate = packed_at(3, kExperts, kWidth, kWidth),
                      .up = packed_at(4, kExperts, kWidth, kWidth),
                      .down = packed_at(5, kExperts, kWidth, kWidth),
                      .out = by_slot(6),
                      .saved_gate = by_slot(7),
                      .saved_up = by_slot(8),
                      .last_stage = LastStage::kExperts,
                      .slot_to_row = static_cast<int32_t*>(address_at(10)),
                      .slot_weights = static_cast<float*>(address_at(11))},
            .gradient = view_at(12, Format::kBf16, 1, kTokens, kWidth),
            .sums_gradient = view_at(13, Format::kBf16, 1, kSlots, 2 * kWidth),
            .x_gradient = view_at(14, Format::kBf16, 1, kTokens, kWidth),
            .slot_weights_gradient = static_cast<float*>(address_at(15))};
  }

  // Returns the weights that the transpositions cover.
  int64_t expect_slabs_within(Workspace workspace, int64_t most_bytes) const {
    int64_t values = 0;
    for (const stages::TransposeParams& params : transposes) {
      const Matrix& out = params.step.out;
      const int64_t start = static_cast<char*>(out.data) - static_cast<char*>(workspace.data);
      const int64_t bytes = (out.batches - 1) * out.batch_stride_bytes +
                            (out.rows - 1) * out.row_stride_bytes + 2 * out.columns;
      EXPECT_GE(start, 0);
      EXPECT_LE(start + bytes, workspace.bytes);
      EXPECT_LE(bytes, most_bytes);
      values += out.batches * out.rows * out.columns;
    }
    return values;
  }

  std::vector<stages::TransposeParams> transposes;
  std::vector<stages::SlabTilesParams> tables;
  std::vector<GemmParams> gemms;
};

TEST_F(Backward, ALayerExpandsASixthOfItsWeightsAtATime) {
  constexpr int64_t kValues = int64_t{3} * kExperts * kWidth * kWidth;
  const MoeBackwardArgs args = layer_backward();
  for (const Context& context : {kH100, on_device(2)}) {
    transposes.clear();
    const Workspace workspace{address_at(9), moe_backward_workspace_bytes(context, args)};
    moe_backward(context, args, workspace);
    EXPECT_EQ(expect_slabs_within(workspace, 2 * kValues / 6), kValues);
    EXPECT_LT(workspace.bytes, 2 * kValues / 5);
  }
}

TEST_F(Backward, EachSlabHasItsOwnTilesAndAGemmThatReadsItInPlace) {
  const MoeBackwardArgs args = layer_backward();
  mock::state().capturing = true;  // the driver then refuses any wait
  moe_backward(kH100, args, {address_at(9), moe_backward_workspace_bytes(kH100, args)});
  std::vector<std::pair<int, int>> experts;
  ASSERT_EQ(tables.size(), gemms.size());
  for (size_t i = 0; i < tables.size(); ++i) {
    experts.emplace_back(tables[i].first_batch, tables[i].end_batch);
    EXPECT_EQ(gemms[i].tiles.entries, tables[i].tiles.entries);
    EXPECT_EQ(gemms[i].weights[0].matrix.data, transposes[0].step.out.data);
    EXPECT_EQ(gemms[i].tokens.data, i < 2 ? args.gradient.data : args.sums_gradient.data);
    EXPECT_FALSE(gemms[i].weights_ready);
  }
  EXPECT_EQ(experts, (std::vector<std::pair<int, int>>{
                         {0, 64}, {64, 128}, {0, 32}, {32, 64}, {64, 96}, {96, 128}}));
}

TEST_F(Backward, OneLargeMatrixIsCutIntoColumns) {
  constexpr int64_t kRows = 201088;
  const GemmBackwardArgs args{.up = packed_at(1, 1, kRows, kWidth),
                              .gradient = view_at(2, Format::kBf16, 1, 64, kRows),
                              .out = view_at(3, Format::kBf16, 1, 64, kWidth)};
  const Workspace workspace{address_at(9), gemm_backward_workspace_bytes(kH100, args)};
  gemm_backward(kH100, args, workspace);
  EXPECT_EQ(expect_slabs_within(workspace, 2 * kRows * kWidth / 4), kRows * kWidth);
  ASSERT_EQ(transposes.size(), gemms.size());
  for (size_t i = 0; i < gemms.size(); ++i) {
    EXPECT_EQ(gemms[i].out,
              static_cast<uint16_t*>(args.out.data) + transposes[i].step.first_column);
  }
}

TEST_F(Backward, BadArgumentsLaunchNothing) {
  MoeBackwardArgs args = layer_backward();
  const Workspace workspace{address_at(9), moe_backward_workspace_bytes(kH100, args)};
  const auto run = [&](int64_t bytes) { moe_backward(kH100, args, {workspace.data, bytes}); };
  EXPECT_THAT([&] { run(workspace.bytes - 1); },
              fails_with<std::invalid_argument>("workspace has"));
  args.x_gradient.data = args.gradient.data;
  EXPECT_THAT([&] { run(workspace.bytes); },
              fails_with<std::invalid_argument>("x_gradient overlaps gradient"));
  args.layer.saved_gate = {};
  EXPECT_THAT([&] { run(workspace.bytes); }, fails_with<std::invalid_argument>("saved_gate has"));
  EXPECT_TRUE(launches.empty());
}

}  // namespace
}  // namespace narrowmm
