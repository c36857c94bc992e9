// What gemm() and moe() would launch on a GPU, after all their checks. Addresses may be slots.
#pragma once

#include "cuda/runtime/plan.h"
#include "narrowmm/moe.h"

namespace narrowmm::ops {

cuda::Plan plan_gemm(const Context& context, const GemmArgs& args, Workspace workspace);
cuda::Plan plan_moe(const Context& context, const MoeArgs& args, Workspace workspace);

}  // namespace narrowmm::ops
