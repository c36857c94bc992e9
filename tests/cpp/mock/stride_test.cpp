// The GEMM kernel steps from row to row in 32 bits, so a longer stride must never reach it.
#include <cstring>

#include "cuda/kernels/gemm/params.h"
#include "fixture.h"
#include "narrowmm/blas.h"
#include "narrowmm/moe.h"

namespace narrowmm {
namespace {

constexpr int64_t kFits = (int64_t{1} << 32) - 16;
constexpr int64_t kTooLong = int64_t{1} << 32;
const Context kRtx4090 = on_device(2);

class LongStride : public MockTest {
 protected:
  void SetUp() override {
    MockTest::SetUp();
    mock::state().see_params = [this](const mock::Launch& launch, const void* params) {
      if (!launch.kernel.starts_with("narrowmm::gemm_kernel")) return;
      std::memcpy(&gemms.emplace_back(), params, sizeof(GemmParams));
    };
  }
  void TearDown() override { mock::state().see_params = nullptr; }

  // These give the parameters of the call's first GEMM kernel.
  GemmParams run_gemm(const Context& context) {
    gemms.clear();
    gemm(context, product, {address_at(9), gemm_workspace_bytes(context, product)});
    return gemms.at(0);
  }

  GemmParams run_layer() {
    gemms.clear();
    layer.options.batch_invariant = true;  // the decode kernels take any stride, and run no GEMM
    moe(kH100, layer, {address_at(9), moe_workspace_bytes(kH100, layer)});
    return gemms.at(0);
  }

  std::vector<GemmParams> gemms;
  GemmArgs product = gemm_of(4, 128, 128);
  MoeArgs layer{.x = product.x,
                .routing = {.top_k = 1},
                .logits = view_at(4, Format::kFp32, 1, 4, 1),
                .placement = {1, 1},
                .gate = product.up,
                .up = product.up,
                .down = product.up,
                .out = product.out};
};

TEST_F(LongStride, OneThatFitsIsUsedInPlace) {
  product.x.row_stride_bytes = product.up.weights.row_stride_bytes = kFits;
  product.out.row_stride_bytes = kFits;
  for (const Context& context : {kH100, kRtx4090}) {
    const GemmParams params = run_gemm(context);
    EXPECT_EQ(params.tokens.row_stride_bytes, kFits);
    EXPECT_EQ(params.weights[0].matrix.row_stride_bytes, kFits);
    EXPECT_EQ(params.out_row_stride_bytes, kFits);
  }
}

TEST_F(LongStride, TokensAreCopied) {
  product.x.row_stride_bytes = layer.x.row_stride_bytes = kTooLong;
  EXPECT_EQ(run_gemm(kH100).tokens.row_stride_bytes, 256);
  EXPECT_EQ(run_layer().tokens.row_stride_bytes, 256);
}

TEST_F(LongStride, WeightsAreCopied) {
  product.up.weights.row_stride_bytes = kTooLong;
  EXPECT_EQ(run_gemm(kRtx4090).weights[0].matrix.row_stride_bytes, 128);
}

TEST_F(LongStride, AnOutputIsRefusedBeforeAnyLaunch) {
  product.x.row_stride_bytes = product.out.row_stride_bytes = kTooLong;
  EXPECT_THAT([&] { run_gemm(kH100); },
              fails_with<std::invalid_argument>("rows of out are 4294967296 bytes apart"));
  EXPECT_THAT(launches, testing::IsEmpty());
}

TEST_F(LongStride, AnOutputOfOneRowMayHaveAny) {
  product.x.rows = product.out.rows = 1;
  product.out.row_stride_bytes = kTooLong;
  EXPECT_EQ(run_gemm(kH100).out, product.out.data);
}

TEST_F(LongStride, AWorkspaceHasRoomForAnyAlgorithmThatStridesMayGiveCublasLt) {
  product.up.weights = view_at(2, Format::kBf16, 1, 128, 128);
  EXPECT_GE(gemm_workspace_bytes(kH100, product), blas::kWorkspaceBytes);
}

}  // namespace
}  // namespace narrowmm
