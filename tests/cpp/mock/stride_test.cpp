// The GEMM kernel steps from row to row in 32 bits, so a longer stride must never reach it.
#include <cstring>

#include "cuda/kernels/gemm_params.h"
#include "fixture.h"
#include "narrowmm/moe.h"
#include "narrowmm/quantize.h"

namespace narrowmm {
namespace {

constexpr int64_t kFits = (int64_t{1} << 32) - 16;
constexpr int64_t kTooLong = int64_t{1} << 32;
constexpr Context kRtx4090{.backend = Backend::kCuda, .device = 2};

// Far apart, and never followed.
void* address(int place) { return reinterpret_cast<void*>(uintptr_t(place) << 44); }

Matrix view_at(int place, Format format, int64_t rows, int64_t columns) {
  Matrix matrix = describe(format, 1, rows, columns);
  matrix.data = address(place);
  if (format == Format::kFp8Row) matrix.scales = address(place + 16);
  return matrix;
}

class LongStride : public MockTest {
 protected:
  void TearDown() override { mock::state().see_params = nullptr; }

  // The parameters of the first GEMM kernel that `call` launches.
  GemmParams first_gemm(const std::function<void()>& call) {
    launches.clear();
    call();
    const size_t index = std::ranges::find_if(launches, is_gemm) - launches.begin();
    EXPECT_LT(index, launches.size());
    launches.clear();
    GemmParams seen{};
    mock::state().see_params = [&](const void* params) {
      if (launches.size() == index) std::memcpy(&seen, params, sizeof(seen));
    };
    call();
    mock::state().see_params = nullptr;
    return seen;
  }

  GemmParams run_gemm(const Context& context) {
    return first_gemm([&] {
      gemm(context, product, {address(9), gemm_workspace_bytes(context, product)});
    });
  }

  GemmParams run_layer() {
    return first_gemm([&] { moe(kH100, layer, {address(9), moe_workspace_bytes(kH100, layer)}); });
  }

  // cuBLASLt, which a mock driver cannot serve, does not take this pair.
  GemmArgs product{.x = view_at(1, Format::kBf16, 4, 128),
                   .up = {view_at(2, Format::kFp8Row, 128, 128)},
                   .out = view_at(3, Format::kBf16, 4, 128)};
  MoeArgs layer{.x = product.x,
                .routing = {.top_k = 1},
                .logits = view_at(4, Format::kFp32, 4, 1),
                .placement = {1, 1},
                .gate = product.up,
                .up = product.up,
                .down = product.up,
                .out = product.out};

 private:
  static bool is_gemm(const mock::Launch& launch) {
    return launch.kernel.starts_with("narrowmm::gemm_kernel");
  }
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

}  // namespace
}  // namespace narrowmm
