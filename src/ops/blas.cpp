#include "narrowmm/blas.h"

#include "cuda/blas/classic.h"
#include "cuda/blas/common.h"
#include "cuda/blas/lt.h"
#include "cuda/runtime/plan.h"
#include "cuda/runtime/stream.h"
#include "narrowmm/gemm.h"
#include "ops/views.h"

namespace narrowmm::blas {
namespace {

constexpr int kFirstFp4Capability = 100;

void require(bool holds, const char* rule) {
  if (!holds) refuse("blas", "{}", rule);
}

void check_range(const char* name, int64_t value, int64_t least, int64_t most = INT32_MAX) {
  ops::check_range({"blas", name}, value, least, most);
}

void check_types(const Types& types) {
  check_range("types.a", static_cast<int>(types.a), 0, static_cast<int>(Type::kE2m1));
  check_range("types.b", static_cast<int>(types.b), 0, static_cast<int>(Type::kE2m1));
  check_range("types.c", static_cast<int>(types.c), 0, static_cast<int>(Type::kE2m1));
  require(!cuda::is_narrow(types.c), "types.c must be FP32, FP16 or BF16");
  require(types.compute == Type::kFp32 || types.compute == Type::kFp16,
          "types.compute must be FP32 or FP16");
}

void check_scales(const Operand& operand, Type type) {
  check_range("scaling", static_cast<int>(operand.scaling), 0, static_cast<int>(Scaling::kNvfp4));
  require(operand.scales == nullptr || cuda::is_narrow(type), "only FP8 and FP4 take scales");
  require(operand.scales != nullptr || operand.scaling == Scaling::kTensor,
          "scales is null, but scaling is not kTensor");
  require((operand.scaling == Scaling::kNvfp4) == (type == Type::kE2m1),
          "kE2m1 and kNvfp4 scales go together");
}

void check_nvfp4(const Problem& problem) {
  require(problem.types->a == problem.types->b && problem.types->compute == Type::kFp32,
          "NVFP4 needs both operands in kE2m1, and FP32 compute");
  require(problem.a.transposed && !problem.b.transposed, "NVFP4 needs A transposed and B not");
  require(problem.alpha == 1 && problem.beta == 0 && problem.batches == 1,
          "NVFP4 needs alpha 1 (use device_alpha), beta 0 and one batch");
  require(problem.k % 16 == 0 && problem.a.leading_dimension % 2 == 0 &&
              problem.b.leading_dimension % 2 == 0,
          "NVFP4 needs k in multiples of 16, and even leading dimensions");
}

bool is_empty(const Problem& problem) {
  return problem.m == 0 || problem.n == 0 || problem.batches == 0;
}

bool needs_own_kernels(const Context& context, const Problem& problem) {
  return problem.types->a == Type::kE2m1 && cuda::card_of(context).capability < kFirstFp4Capability;
}

Matrix nvfp4_view(const Operand& operand, int64_t rows, int64_t columns) {
  const int64_t scale_stride = (columns / 16 + 3) / 4 * 4;
  return {.format = Format::kNvfp4,
          .rows = rows,
          .columns = columns,
          .data = const_cast<void*>(operand.data),
          .row_stride_bytes = operand.leading_dimension / 2,
          .batch_stride_bytes = rows * operand.leading_dimension / 2,
          .scales = const_cast<void*>(operand.scales),
          .scale_layout = ScaleLayout::k128x4,
          .scale_row_stride = scale_stride,
          .scale_batch_stride = (rows + 127) / 128 * 128 * scale_stride};
}

// Column-major C is row-major C^T = B^T * A: B holds the tokens and A the weights.
GemmArgs nvfp4_args(const Problem& problem) {
  const Type type = problem.types->c;
  const Format narrow_format = type == Type::kFp16 ? Format::kFp16 : Format::kBf16;
  const int64_t stride_bytes = problem.c.leading_dimension * (type == Type::kFp32 ? 4 : 2);
  GemmArgs args;
  args.x = nvfp4_view(problem.b, problem.n, problem.k);
  args.up.weights = nvfp4_view(problem.a, problem.m, problem.k);
  args.up.weights.global_scale = const_cast<float*>(problem.device_alpha);
  args.up.bias = {problem.bias, narrow_format};
  args.out = {.format = type == Type::kFp32 ? Format::kFp32 : narrow_format,
              .rows = problem.n,
              .columns = problem.m,
              .data = problem.c.data,
              .row_stride_bytes = stride_bytes,
              .batch_stride_bytes = problem.n * stride_bytes};
  return args;
}

// With alpha on the device, beta must be there too: it takes the start of the workspace.
Workspace algorithm_workspace(const Problem& problem, Workspace workspace) {
  const Workspace aligned = cuda::aligned_part(workspace);
  if (problem.device_alpha == nullptr) return aligned;
  constexpr int64_t kBetaBytes = cuda::kBlasWorkspaceAlignment;
  require(aligned.bytes >= kBetaBytes, "device_alpha needs a workspace of at least 512 bytes");
  return {static_cast<char*>(aligned.data) + kBetaBytes, aligned.bytes - kBetaBytes};
}

}  // namespace

struct Runner::Shared {
  explicit Shared(const Handles& borrowed) : classic(borrowed.cublas), lt(borrowed.cublas_lt) {}

  cuda::LtCall call(const Context& context, const Problem& problem, Workspace workspace) const {
    return {context, problem, algorithm_workspace(problem, workspace).bytes, lt};
  }

  cuda::ClassicBlas classic;
  void* lt;
};

Runner::Runner(const Context& context, Workspace workspace, Handles borrowed)
    : context_(context), workspace_(workspace), shared_(std::make_shared<Shared>(borrowed)) {
  require(context.backend == Backend::kCuda, "context.backend must be kCuda");
}

Problem Runner::checked(const Problem& problem) const {
  Problem result = problem;
  const Types types = *(result.types = problem.types.value_or(types_));
  check_types(types);
  check_range("m", problem.m, 0);
  check_range("n", problem.n, 0);
  check_range("k", problem.k, 1);
  check_range("batches", problem.batches, 0);
  check_range("a.leading_dimension", problem.a.leading_dimension,
              problem.a.transposed ? problem.k : problem.m);
  check_range("b.leading_dimension", problem.b.leading_dimension,
              problem.b.transposed ? problem.n : problem.k);
  check_range("c.leading_dimension", problem.c.leading_dimension, problem.m);
  if (problem.batches > 1) check_range("c.batch_stride", problem.c.batch_stride, 1, INT64_MAX);
  check_scales(problem.a, types.a);
  check_scales(problem.b, types.b);
  require(is_empty(problem) ||
              (problem.a.data != nullptr && problem.b.data != nullptr && problem.c.data != nullptr),
          "a.data, b.data and c.data must not be null");
  require(!problem.fast_accum || types.a == Type::kE4m3, "fast_accum is for FP8 only");
  require(problem.device_alpha == nullptr ||
              (problem.alpha == 1 && problem.beta == 0 && types.compute == Type::kFp32),
          "device_alpha needs alpha 1, beta 0 and FP32 compute");
  if (types.a == Type::kE2m1 || types.b == Type::kE2m1) check_nvfp4(result);
  return result;
}

int64_t Runner::workspace_bytes(const Problem& problem) const {
  const Problem typed = checked(problem);
  if (!needs_own_kernels(context_, typed)) return kWorkspaceBytes;
  return gemm_workspace_bytes(context_, nvfp4_args(typed));
}

void Runner::gemm(const Problem& problem, const std::optional<Algorithm>& algorithm) const {
  const Problem typed = checked(problem);
  if (is_empty(typed)) return;
  if (needs_own_kernels(context_, typed)) {
    narrowmm::gemm(context_, nvfp4_args(typed), workspace_);
    return;
  }
  const cuda::LtCall call = shared_->call(context_, typed, workspace_);
  std::optional<Algorithm> chosen = algorithm;
  if (!chosen || !cuda::lt_fits(call, *chosen)) {
    const std::optional<cuda::LtChoice> choice = cuda::lt_default(call);
    require(choice.has_value(),
            "cuBLASLt has no algorithm for these types, transposes, scales and alignments on this "
            "card; FP8 needs A transposed, B not, and strides in multiples of 16 bytes, and "
            "scaling other than kTensor needs cuBLAS 12.9 or later");
    chosen = choice->algorithm;
  }
  auto* const beta = static_cast<float*>(cuda::aligned_part(workspace_).data);
  if (typed.device_alpha != nullptr) cuda::fill_bytes(context_, beta, 0, sizeof(float));
  cuda::lt_gemm(call, *chosen, algorithm_workspace(typed, workspace_), beta);
}

void Runner::gemm_ex(const Problem& problem, int algorithm) const {
  const Problem typed = checked(problem);
  require(!cuda::is_narrow(typed.types->a) && !cuda::is_narrow(typed.types->b) &&
              typed.bias == nullptr && typed.device_alpha == nullptr,
          "gemm_ex takes no FP8, FP4, bias or device_alpha; use gemm");
  if (is_empty(typed)) return;
  // cuBLAS runs cuBLASLt's algorithms, and does not tell which.
  if (cuda::lt_is_defective_for(shared_->call(context_, typed, workspace_))) return gemm(problem);
  shared_->classic.gemm(context_, typed, algorithm, workspace_);
}

std::vector<Algorithm> Runner::algorithms(const Problem& problem, int most) const {
  const Problem typed = checked(problem);
  check_range("most", most, 1, kMaxAlgorithms);
  std::vector<Algorithm> result;
  if (is_empty(typed) || needs_own_kernels(context_, typed)) return result;
  for (const auto& choice : cuda::lt_algorithms(shared_->call(context_, typed, workspace_), most)) {
    result.push_back(choice.algorithm);
  }
  return result;
}

bool Runner::fits(const Problem& problem, const Algorithm& algorithm) const {
  const Problem typed = checked(problem);
  return !is_empty(typed) && !needs_own_kernels(context_, typed) &&
         cuda::lt_fits(shared_->call(context_, typed, workspace_), algorithm);
}

std::string describe(const Algorithm& algorithm) { return cuda::lt_describe(algorithm); }

}  // namespace narrowmm::blas
