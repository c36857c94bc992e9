#include "cuda/blas/classic.h"

#include "cuda/blas/lt_library.h"

namespace narrowmm::cuda {
namespace {

// The header overloads this one, so its type cannot be taken from the name.
using GemmFunction = cublasStatus_t(cublasHandle_t, cublasOperation_t, cublasOperation_t, int, int,
                                    int, const void*, const void*, cudaDataType, int, int64_t,
                                    const void*, cudaDataType, int, int64_t, const void*, void*,
                                    cudaDataType, int, int64_t, int, cublasComputeType_t,
                                    cublasGemmAlgo_t);

// Of the same release as cuBLASLt, which it needs and may not find by itself.
struct ClassicLibrary {
  SharedLibrary library{{"libcublas.so." + std::to_string(lt_library().version / 10000)},
                        kBlasRemedy};

  NARROWMM_ENTRY(create, cublasCreate_v2);
  NARROWMM_ENTRY(destroy, cublasDestroy_v2);
  NARROWMM_ENTRY(set_math_mode, cublasSetMathMode);
  NARROWMM_ENTRY(set_stream, cublasSetStream_v2);
  NARROWMM_ENTRY(set_workspace, cublasSetWorkspace_v2);
  NARROWMM_ENTRY(set_pointer_mode, cublasSetPointerMode_v2);
  GemmFunction* gemm = library.find<GemmFunction>("cublasGemmStridedBatchedEx");
};

std::shared_ptr<void> create_handle(const ClassicLibrary& api) {
  const RelaxedCapture relaxed;
  cublasHandle_t handle = nullptr;
  check_blas(api.create(&handle), "cublasCreate");
  std::shared_ptr<void> owner(handle, api.destroy);
  check_blas(api.set_math_mode(handle, CUBLAS_MATH_DISALLOW_REDUCED_PRECISION_REDUCTION),
             "cublasSetMathMode");
  return owner;
}

cublasOperation_t operation_of(const blas::Operand& operand) {
  return operand.transposed ? CUBLAS_OP_T : CUBLAS_OP_N;
}

}  // namespace

void ClassicBlas::gemm(const Context& context, const blas::Problem& problem, int algorithm,
                       Workspace workspace) {
  static const ClassicLibrary& api = *new ClassicLibrary;
  const ContextGuard guard(context.device);
  const std::lock_guard lock(mutex_);
  if (handle_ == nullptr) handle_ = create_handle(api);
  auto* const handle = static_cast<cublasHandle_t>(handle_.get());

  // Setting the stream resets the workspace.
  check_blas(api.set_stream(handle, static_cast<cudaStream_t>(context.stream)), "cublasSetStream");
  workspace = aligned_part(workspace);
  check_blas(api.set_workspace(handle, workspace.data, workspace.bytes), "cublasSetWorkspace");
  check_blas(api.set_pointer_mode(handle, CUBLAS_POINTER_MODE_HOST), "cublasSetPointerMode");

  const blas::Types& types = *problem.types;
  const uint32_t alpha = scalar_bits(problem.alpha, types.compute);
  const uint32_t beta = scalar_bits(problem.beta, types.compute);
  const auto narrow = [](int64_t size) { return static_cast<int>(size); };
  const auto run = [&](cublasGemmAlgo_t chosen) {
    return api.gemm(handle, operation_of(problem.a), operation_of(problem.b), narrow(problem.m),
                    narrow(problem.n), narrow(problem.k), &alpha, problem.a.data,
                    data_type(types.a), narrow(problem.a.leading_dimension), problem.a.batch_stride,
                    problem.b.data, data_type(types.b), narrow(problem.b.leading_dimension),
                    problem.b.batch_stride, &beta, problem.c.data, data_type(types.c),
                    narrow(problem.c.leading_dimension), problem.c.batch_stride,
                    narrow(problem.batches), compute_type(types.compute), chosen);
  };
  const bool is_known = algorithm >= 0 && algorithm <= CUBLAS_GEMM_ALGO15_TENSOR_OP;
  if (is_known && run(static_cast<cublasGemmAlgo_t>(algorithm)) == CUBLAS_STATUS_SUCCESS) return;
  check_blas(run(CUBLAS_GEMM_DEFAULT), "cublasGemmStridedBatchedEx");
}

}  // namespace narrowmm::cuda
