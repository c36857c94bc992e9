// GEMM through cuBLASLt, for problems that have been checked and have their types.
#pragma once

#include "cuda/runtime/plan.h"
#include "narrowmm/blas.h"

namespace narrowmm::cuda {

struct LtCall {
  Context context;
  blas::Problem problem;
  int64_t workspace_limit_bytes = 0;  // what an algorithm may ask for
  void* handle = nullptr;             // null uses ours
};

struct LtChoice {
  blas::Algorithm algorithm;
  int64_t workspace_bytes = 0;
};

// No function here gives or accepts an algorithm that lt_defects.h describes.
std::vector<LtChoice> lt_algorithms(const LtCall& call, int most);
// The best of them, but not one that needs a second launch only to clear a counter. Cached, also
// when there is none.
std::optional<LtChoice> lt_default(const LtCall& call);
bool lt_fits(const LtCall& call, const blas::Algorithm& algorithm);
// Whether cuBLAS, left to choose for itself, might take such an algorithm.
bool lt_is_defective_for(const LtCall& call);

// `workspace` is aligned. With a device alpha, `device_beta` points to a zero.
void lt_gemm(const LtCall& call, const blas::Algorithm& algorithm, Workspace workspace,
             const float* device_beta = nullptr);

// The same as the last step of a plan, with alpha on the host.
void plan_lt_gemm(Plan& plan, const LtCall& call, const LtChoice& choice);

std::string lt_describe(const blas::Algorithm& algorithm);

}  // namespace narrowmm::cuda
