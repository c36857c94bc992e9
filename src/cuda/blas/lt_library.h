// cuBLASLt's entry points.
#pragma once

#include <cublasLt.h>

#include "cuda/blas/common.h"
#include "cuda/runtime/device.h"

namespace narrowmm::cuda {

struct LtLibrary {
  SharedLibrary library{{"libcublasLt.so.13", "libcublasLt.so.12"}, kBlasRemedy};

  NARROWMM_ENTRY(get_version, cublasLtGetVersion);
  size_t version = get_version();  // 10000 * major + 100 * minor + patch

  NARROWMM_ENTRY(create, cublasLtCreate);
  NARROWMM_ENTRY(status_string, cublasLtGetStatusString);

  // The header's functions cublasLt...Init are inline, and call those named "_internal".
  NARROWMM_ENTRY(init_operation, cublasLtMatmulDescInit_internal);
  NARROWMM_ENTRY(set_operation, cublasLtMatmulDescSetAttribute);

  NARROWMM_ENTRY(init_layout, cublasLtMatrixLayoutInit_internal);
  NARROWMM_ENTRY(set_layout, cublasLtMatrixLayoutSetAttribute);

  NARROWMM_ENTRY(create_preference, cublasLtMatmulPreferenceCreate);
  NARROWMM_ENTRY(destroy_preference, cublasLtMatmulPreferenceDestroy);
  NARROWMM_ENTRY(set_preference, cublasLtMatmulPreferenceSetAttribute);

  NARROWMM_ENTRY(heuristic, cublasLtMatmulAlgoGetHeuristic);
  NARROWMM_ENTRY(check_algorithm, cublasLtMatmulAlgoCheck);
  NARROWMM_ENTRY(algorithm_attribute, cublasLtMatmulAlgoConfigGetAttribute);
  NARROWMM_ENTRY(set_algorithm, cublasLtMatmulAlgoConfigSetAttribute);
  NARROWMM_ENTRY(algorithm_capability, cublasLtMatmulAlgoCapGetAttribute);
  NARROWMM_ENTRY(matmul, cublasLtMatmul);
};

// Throws std::runtime_error, with the remedy, if it is missing.
const LtLibrary& lt_library();
// Says once, on standard error, if it is missing.
bool has_lt_library();

// The first to take one scale for each row or block of FP8.
inline constexpr size_t kFirstLtWithVectorScales = 120900;

inline cublasComputeType_t compute_type(blas::Type type) {
  return type == blas::Type::kFp16 ? CUBLAS_COMPUTE_16F : CUBLAS_COMPUTE_32F;
}

void check_blas(cublasStatus_t status, const char* action);

// The one handle that we keep for the guard's context. Threads may share it.
cublasLtHandle_t lt_handle(const ContextGuard& guard);

}  // namespace narrowmm::cuda
