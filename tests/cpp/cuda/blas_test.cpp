// Inputs are small integers and scales are powers of two, so that every sum is exact in FP32.
#include "narrowmm/blas.h"

#include <random>

#include "cuda/blas/lt_library.h"
#include "cuda/plan/strategy.h"
#include "support/gpu_memory.h"

namespace narrowmm::blas {
namespace {

using testing::HasSubstr;
using testing::ThrowsMessage;
using Values = std::vector<float>;

Values draw(int64_t count, const Values& choices = {-2, -1, 0, 1, 2}) {
  static std::mt19937 random(1);
  Values values(count);
  for (float& value : values) value = choices[random() % choices.size()];
  return values;
}

Values draw_scales(int64_t count) { return draw(count, {0.5, 1, 2}); }

int bits_of(Type type) { return std::array{32, 16, 16, 8, 4}[static_cast<int>(type)]; }

std::vector<uint8_t> encode(const Values& values, Type type) {
  using namespace formats;
  const std::array encoders{Float32::encode, Float16::encode, BFloat16::encode, E4M3::encode,
                            E2M1::encode};
  const int bits = bits_of(type);
  std::vector<uint8_t> bytes(values.size() * bits / 8);
  for (size_t i = 0; i < values.size(); ++i) {
    // Adding zero makes every zero positive.
    const uint32_t code = encoders[static_cast<int>(type)](values[i] + 0.0F) << (i * bits % 8);
    for (int byte = 0; byte * 8 < bits; ++byte) bytes[i * bits / 8 + byte] |= code >> (8 * byte);
  }
  return bytes;
}

// Both operands have k innermost. The result is [batches, n, m], which is column-major C.
struct Case {
  int m = 256, n = 48, k = 512, batches = 1;
  Values a = draw(batches * m * k);
  Values b = draw(batches * n * k);

  // Takes scale(i, j, column).
  template <class Scale>
  Values product(const Scale& scale, const Values& bias = {}) const {
    Values c;
    for (int row = 0; row < batches * n; ++row) {
      for (int i = 0; i < m; ++i) {
        const float* left = &a[(row / n * m + i) * k];
        const float* right = &b[row * k];
        float sum = bias.empty() ? 0 : bias[i];
        for (int l = 0; l < k; ++l) sum += left[l] * right[l] * scale(i, row % n, l);
        c.push_back(sum);
      }
    }
    return c;
  }
  Values product(float scale = 1, const Values& bias = {}) const {
    return product([scale](int, int, int) { return scale; }, bias);
  }
};

class BlasGpu : public GpuTest {
 protected:
  Problem problem_of(const Case& data, Types types) {
    const int64_t size = data.m * data.n;
    return {.m = data.m,
            .n = data.n,
            .k = data.k,
            .batches = data.batches,
            .a = {upload(encode(data.a, types.a)), data.k, true, data.m * data.k},
            .b = {upload(encode(data.b, types.b)), data.k, false, data.n * data.k},
            .c = {allocate(data.batches * size * bits_of(types.c) / 8).data, data.m, size},
            .types = types};
  }

  Runner runner() { return Runner(context, allocate(kWorkspaceBytes)); }

  // Also poisons C for the next call.
  void expect_result(const Problem& problem, const Values& expected) {
    const std::vector<uint8_t> bytes = encode(expected, problem.types->c);
    EXPECT_TRUE(download<uint8_t>(problem.c.data, bytes.size()) == bytes);
    cuda::fill_bytes(context, problem.c.data, 0xFF, bytes.size());
  }

  static GemmArgs args_of(const Problem& problem, Format x, Format weights) {
    const auto view = [&](Format format, const void* data, int64_t rows, int64_t columns,
                          Type type) {
      const int64_t stride = columns * bits_of(type) / 8;
      return Matrix{format,  Layout::kRowMajor,       problem.batches, rows,
                    columns, const_cast<void*>(data), stride,          rows * stride};
    };
    return {.x = view(x, problem.b.data, problem.n, problem.k, problem.types->b),
            .up = {view(weights, problem.a.data, problem.m, problem.k, problem.types->a)},
            .out = view(Format::kBf16, problem.c.data, problem.n, problem.m, Type::kBf16)};
  }

  void expect_dense(const Problem& problem, const GemmArgs& args, const Values& expected) {
    const auto& strategy = cuda::cublaslt_gemm();
    ASSERT_TRUE(strategy.supports(context, args));
    strategy.plan(context, args).run(allocate(strategy.scratch_bytes(context, args)));
    expect_result(problem, expected);
  }
};

TEST_F(BlasGpu, StridedBatchesInEachWideTypeOnBothLibraries) {
  const Case data{.m = 40, .n = 24, .k = 64, .batches = 3};
  const Values expected = data.product(0.5F);
  const Runner blas = runner();
  for (const Types types :
       {Types{}, Types::of(Type::kFp16, Type::kFp16), Types::of(Type::kBf16, Type::kBf16),
        Types::of(Type::kBf16, Type::kFp32),
        Types{Type::kFp16, Type::kFp16, Type::kFp16, Type::kFp16}}) {
    SCOPED_TRACE(testing::PrintToString(types));
    Problem problem = problem_of(data, types);
    problem.alpha = 0.5F;
    blas.gemm(problem);
    expect_result(problem, expected);
    blas.gemm_ex(problem, 3);
    expect_result(problem, expected);
  }
}

TEST_F(BlasGpu, TransposesBetaAndStoredTypesInACopy) {
  Runner original = runner();
  original.set_types(Types::of(Type::kFp16, Type::kFp32));
  const Runner blas = original;
  // A is [1 3; 2 4] and op(B) is [5 6; 7 8].
  const Problem problem{.m = 2,
                        .n = 2,
                        .k = 2,
                        .a = {upload(encode({1, 2, 9, 3, 4, 9}, Type::kFp16)), 3},
                        .b = {upload(encode({5, 6, 7, 8}, Type::kFp16)), 2, true},
                        .c = {upload(Values{1, 2, 3, 4}), 2},
                        .beta = 2};
  blas.gemm(problem);
  EXPECT_EQ(download<float>(problem.c.data, 4), (Values{28, 42, 36, 52}));
  blas.gemm_ex(problem);
  EXPECT_EQ(download<float>(problem.c.data, 4), (Values{82, 122, 102, 148}));
}

TEST_F(BlasGpu, ChosenAlgorithmsBiasAndABorrowedHandle) {
  const Case data{.m = 64};
  const Values bias = draw(data.m);
  const Values expected = data.product(1.0F, bias);
  Problem problem = problem_of(data, Types::of(Type::kBf16, Type::kBf16));
  problem.bias = upload(encode(bias, Type::kBf16));
  const Runner blas(context, allocate(kWorkspaceBytes),
                    {.cublas_lt = cuda::lt_handle(cuda::ContextGuard(0))});
  const std::vector<Algorithm> algorithms = blas.algorithms(problem, 4);
  ASSERT_FALSE(algorithms.empty());
  for (const Algorithm& algorithm : algorithms) {
    SCOPED_TRACE(describe(algorithm));
    EXPECT_TRUE(blas.fits(problem, algorithm));
    blas.gemm(problem, algorithm);
    expect_result(problem, expected);
  }
  const Problem other = problem_of(data, Types{});
  const Algorithm for_fp32 = blas.algorithms(other, 1).at(0);
  EXPECT_NE(describe(for_fp32), describe(algorithms[0]));
  EXPECT_FALSE(blas.fits(problem, for_fp32));
  blas.gemm(problem, for_fp32);
  expect_result(problem, expected);
}

// K / 9 rounds down to two stages, and a defective split would lose the last 8 products.
TEST_F(BlasGpu, ASplitThatDoesNotDivideKKeepsItsTail) {
  const Case data{.m = 64, .n = 8, .k = 9 * 128 + 8};
  const Values expected = data.product();
  const Problem problem = problem_of(data, Types::of(Type::kBf16, Type::kFp32));
  const Runner blas = runner();
  const std::vector<Algorithm> listed = blas.algorithms(problem, 16);
  ASSERT_FALSE(listed.empty());
  for (const Algorithm& algorithm : listed) {
    auto split = std::bit_cast<cublasLtMatmulAlgo_t>(algorithm);
    const auto set = [&](cublasLtMatmulAlgoConfigAttributes_t attribute, int32_t value) {
      cuda::lt_library().set_algorithm(&split, attribute, &value, sizeof(value));
    };
    set(CUBLASLT_ALGO_CONFIG_SPLITK_NUM, 9);
    set(CUBLASLT_ALGO_CONFIG_REDUCTION_SCHEME, CUBLASLT_REDUCTION_SCHEME_COMPUTE_TYPE);
    for (const Algorithm& given : {algorithm, std::bit_cast<Algorithm>(split)}) {
      SCOPED_TRACE(describe(given));
      blas.gemm(problem, given);
      expect_result(problem, expected);
    }
  }
  blas.gemm_ex(problem);
  expect_result(problem, expected);
}

TEST_F(BlasGpu, DeviceAlpha) {
  const Case data{.m = 64};
  Problem problem = problem_of(data, Types::of(Type::kBf16, Type::kFp32));
  problem.device_alpha = upload(Values{4});
  runner().gemm(problem);
  expect_result(problem, data.product(4.0F));
}

TEST_F(BlasGpu, Fp8WithScalesBiasAndFastAccumulation) {
  if (!cuda::card_of(context).fp8_mma) GTEST_SKIP() << "the card has no FP8";
  const Case data{.m = 64};
  const Values bias = draw(data.m);
  const Values expected = data.product(2.0F, bias);
  Problem problem = problem_of(data, Types::of(Type::kE4m3, Type::kBf16));
  GemmArgs args = args_of(problem, Format::kFp8, Format::kFp8);
  problem.a.scales = args.up.weights.global_scale = upload(Values{0.5});
  problem.b.scales = args.x.global_scale = upload(Values{4});
  problem.bias = upload(encode(bias, Type::kBf16));
  args.up.bias = {problem.bias, Format::kBf16};
  for (const bool fast : {false, true}) {
    problem.fast_accum = args.options.fast_accum = fast;
    runner().gemm(problem);
    expect_result(problem, expected);
    expect_dense(problem, args, expected);
  }
}

TEST_F(BlasGpu, DenseBatchedBf16) {
  const Case data{.m = 40, .n = 23, .k = 72, .batches = 2};
  const Problem problem = problem_of(data, Types::of(Type::kBf16, Type::kBf16));
  expect_dense(problem, args_of(problem, Format::kBf16, Format::kBf16), data.product());
}

TEST_F(BlasGpu, DenseRowAndBlockScales) {
  if (!cuda::card_of(context).hopper) GTEST_SKIP() << "the card is not Hopper";
  const Case data;
  const Problem problem = problem_of(data, Types::of(Type::kE4m3, Type::kBf16));
  const Values of_a = draw_scales(data.m);
  const Values of_b = draw_scales(4 * data.n);
  GemmArgs args = args_of(problem, Format::kFp8Row, Format::kFp8Row);
  args.up.weights.scales = upload(of_a);
  args.x.scales = upload(of_b);
  args.up.weights.scale_row_stride = args.x.scale_row_stride = 1;
  expect_dense(problem, args, data.product([&](int i, int j, int) { return of_a[i] * of_b[j]; }));

  args.up.weights.format = Format::kFp8Block;
  args.up.weights.scale_row_stride = 4;
  args.x.format = Format::kFp8Group;
  args.x.scale_column_stride = data.n;
  expect_dense(problem, args, data.product([&](int i, int j, int l) {
    return of_a[i / 128 * 4 + l / 128] * of_b[l / 128 * data.n + j];
  }));
}

TEST_F(BlasGpu, Nvfp4) {
  const Case data{.m = 128, .n = 40, .k = 64};
  const Values of_a = draw_scales(512);
  const Values of_b = draw_scales(512);
  Problem problem = problem_of(data, Types::of(Type::kE2m1, Type::kBf16));
  problem.a.scales = upload(encode(of_a, Type::kE4m3));
  problem.b.scales = upload(encode(of_b, Type::kE4m3));
  problem.a.scaling = problem.b.scaling = Scaling::kNvfp4;
  problem.device_alpha = upload(Values{0.25});
  Runner blas(context);
  blas.set_workspace(allocate(blas.workspace_bytes(problem)));
  blas.gemm(problem);
  const auto at = [](int row, int column) { return row % 32 * 16 + row / 32 * 4 + column / 16; };
  expect_result(problem, data.product([&](int i, int j, int l) {
    return of_a[at(i, l)] * of_b[at(j, l)] / 4;
  }));
}

TEST(Blas, RefusesWhatItCannotHonour) {
  const Runner blas({.backend = Backend::kCuda, .device = kOfflineDevice});
  float data = 0;
  const Problem good{.m = 4, .n = 4, .k = 8, .a = {&data, 4}, .b = {&data, 8}, .c = {&data, 4}};
  const auto expect_refusal = [&](const auto& spoil, const char* message) {
    Problem problem = good;
    spoil(problem);
    EXPECT_THAT([&] { blas.gemm_ex(problem); },
                ThrowsMessage<std::invalid_argument>(HasSubstr(message)));
  };
  expect_refusal([](Problem& p) { p.a.transposed = true; }, "a.leading_dimension is 4, expected 8");
  expect_refusal([](Problem& p) { p.m = int64_t{1} << 31; }, "m is 2147483648");
  expect_refusal([&](Problem& p) { p.bias = &data; }, "gemm_ex takes no");
  expect_refusal([&](Problem& p) { p.b.scales = &data; }, "only FP8 and FP4 take scales");
  expect_refusal([](Problem& p) { p.fast_accum = true; }, "FP8 only");
  expect_refusal([](Problem& p) { p.batches = 2; }, "c.batch_stride is 0");
}

}  // namespace
}  // namespace narrowmm::blas
