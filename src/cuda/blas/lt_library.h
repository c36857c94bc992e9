// cuBLASLt's entry points.
#pragma once

#include <cublasLt.h>

#include "cuda/blas/common.h"
#include "cuda/runtime/device.h"

namespace narrowmm::cuda {

struct LtLibrary {
  SharedLibrary library{{"libcublasLt.so.13", "libcublasLt.so.12"}, kBlasRemedy};

  decltype(&cublasLtGetVersion) get_version = library["cublasLtGetVersion"];
  size_t version = get_version();  // 10000 * major + 100 * minor + patch

  decltype(&cublasLtCreate) create = library["cublasLtCreate"];
  decltype(&cublasLtGetStatusString) status_string = library["cublasLtGetStatusString"];

  // The header's functions cublasLt...Init are inline, and call those named "_internal".
  decltype(&cublasLtMatmulDescInit_internal) init_operation =
      library["cublasLtMatmulDescInit_internal"];
  decltype(&cublasLtMatmulDescSetAttribute) set_operation =
      library["cublasLtMatmulDescSetAttribute"];

  decltype(&cublasLtMatrixLayoutInit_internal) init_layout =
      library["cublasLtMatrixLayoutInit_internal"];
  decltype(&cublasLtMatrixLayoutSetAttribute) set_layout =
      library["cublasLtMatrixLayoutSetAttribute"];

  decltype(&cublasLtMatmulPreferenceCreate) create_preference =
      library["cublasLtMatmulPreferenceCreate"];
  decltype(&cublasLtMatmulPreferenceDestroy) destroy_preference =
      library["cublasLtMatmulPreferenceDestroy"];
  decltype(&cublasLtMatmulPreferenceSetAttribute) set_preference =
      library["cublasLtMatmulPreferenceSetAttribute"];

  decltype(&cublasLtMatmulAlgoGetHeuristic) heuristic = library["cublasLtMatmulAlgoGetHeuristic"];
  decltype(&cublasLtMatmulAlgoCheck) check_algorithm = library["cublasLtMatmulAlgoCheck"];
  decltype(&cublasLtMatmulAlgoConfigGetAttribute) algorithm_attribute =
      library["cublasLtMatmulAlgoConfigGetAttribute"];
  decltype(&cublasLtMatmulAlgoConfigSetAttribute) set_algorithm =
      library["cublasLtMatmulAlgoConfigSetAttribute"];
  decltype(&cublasLtMatmulAlgoCapGetAttribute) algorithm_capability =
      library["cublasLtMatmulAlgoCapGetAttribute"];
  decltype(&cublasLtMatmul) matmul = library["cublasLtMatmul"];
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
