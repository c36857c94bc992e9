// cuBLAS and cuBLASLt, loaded at run time, in their own column-major terms:
//
//   C = alpha * op(A) * op(B) + beta * C + bias,   op(A) is m x k and op(B) is k x n.
//
// Every call applies all that it is given, or refuses. Nothing is allocated on the device, but for
// cuBLAS's own handle in the first gemm_ex(). gemm.h is the simpler way to multiply.
#pragma once

#include <array>
#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "narrowmm/context.h"

namespace narrowmm::blas {

enum class Type : int32_t { kFp32, kFp16, kBf16, kE4m3, kE2m1 };

// Types::of(Type::kE4m3, Type::kBf16) and the like are the presets.
struct Types {
  Type a = Type::kFp32;
  Type b = Type::kFp32;
  Type c = Type::kFp32;
  Type compute = Type::kFp32;  // or kFp16, which also rounds alpha and beta to FP16

  static constexpr Types of(Type input, Type output) { return {input, input, output}; }
};

// The layout of an operand's scales. "Outer" is m for A and n for B.
enum class Scaling : int32_t {
  kTensor,  // one FP32 value, or none
  kOuter,   // FP32 [outer]
  kGroup,   // FP32 [ceil(k / 128), outer]
  kBlock,   // FP32 [ceil(outer / 128), ceil(k / 128) rounded up to a multiple of 4]
  kNvfp4,   // E4M3, one per 16 along k, in ScaleLayout::k128x4
};

// Strides count elements.
struct Operand {
  const void* data = nullptr;
  int64_t leading_dimension = 0;
  bool transposed = false;
  int64_t batch_stride = 0;
  const void* scales = nullptr;  // on the device; kE4m3 and kE2m1 only
  Scaling scaling = Scaling::kTensor;
};

struct Result {
  void* data = nullptr;
  int64_t leading_dimension = 0;
  int64_t batch_stride = 0;
};

// kE2m1 needs A transposed and B not, kNvfp4 scales on both, alpha 1, beta 0 and one batch.
struct Problem {
  int64_t m = 0;
  int64_t n = 0;
  int64_t k = 0;
  int64_t batches = 1;
  Operand a;
  Operand b;
  Result c;
  std::optional<Types> types;  // none uses the runner's

  float alpha = 1;
  float beta = 0;
  const float* device_alpha = nullptr;  // in place of alpha; needs beta 0 and FP32 compute
  const void* bias = nullptr;           // [m] in C's type; BF16 for FP8 or FP4 into FP32
  bool fast_accum = false;              // FP8 only
};

// A cublasLtMatmulAlgo_t.
struct Algorithm {
  std::array<uint64_t, 8> opaque{};
};

// A cublasHandle_t and a cublasLtHandle_t that outlive the runner; it makes those that are null.
// gemm_ex() leaves the first with the runner's stream and workspace, and with host pointer mode.
struct Handles {
  void* cublas = nullptr;
  void* cublas_lt = nullptr;
};

inline constexpr int kMaxAlgorithms = 200;
inline constexpr int64_t kWorkspaceBytes = int64_t{32} << 20;

// A copy shares the handles and keeps all settings. Give each thread and stream its own workspace.
// Split sums are reduced in the compute type and in a fixed order, so reruns give the same bits.
class Runner {
 public:
  explicit Runner(const Context& context, Workspace workspace = {}, Handles borrowed = {});

  void set_stream(void* stream) { context_.stream = stream; }
  void set_workspace(Workspace workspace) { workspace_ = workspace; }
  void set_types(const Types& types) { types_ = types; }

  // kWorkspaceBytes, which is advice; or, for NVFP4 on our own kernels, what they require.
  int64_t workspace_bytes(const Problem& problem) const;

  // Through cuBLASLt, or our own kernels for NVFP4 before Blackwell. An algorithm that does not fit
  // gives way to the default.
  void gemm(const Problem& problem, const std::optional<Algorithm>& algorithm = {}) const;
  // Through cublasGemmStridedBatchedEx: 16 and 32 bits only, and no bias or device alpha.
  // `algorithm` is a cublasGemmAlgo_t. Where cuBLAS might pick a defective one, this is gemm().
  void gemm_ex(const Problem& problem, int algorithm = -1) const;

  // Those that fit the problem and the workspace, best first by cuBLASLt's heuristic. One
  // that NVIDIA lists as giving wrong results on this version and device does not fit.
  std::vector<Algorithm> algorithms(const Problem& problem, int most = kMaxAlgorithms) const;
  bool fits(const Problem& problem, const Algorithm& algorithm) const;

 private:
  struct Shared;

  Problem checked(const Problem& problem) const;

  Context context_;
  Workspace workspace_;
  Types types_;
  std::shared_ptr<Shared> shared_;
};

// Id, tile, stages, split-K, reduction, swizzle, MMA and cluster shape, as cuBLASLt numbers them.
std::string describe(const Algorithm& algorithm);

}  // namespace narrowmm::blas
