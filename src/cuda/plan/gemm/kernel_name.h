// The GEMM kernel's instantiation, as C++ source.
#pragma once

#include "cuda/kernels/gemm/variant.h"
#include "cuda/runtime/plan.h"

namespace narrowmm::cuda {

inline constexpr char kGemmHeader[] = "cuda/kernels/gemm/gemm.cuh";

// It lasts as long as its thread.
const KernelName& kernel_name(const GemmKind& kind, const TileConfig& config);

}  // namespace narrowmm::cuda
