// A layer's router.
#pragma once

#include "cuda/runtime/plan.h"
#include "narrowmm/moe.h"

namespace narrowmm::cuda {

// Returns the FP32 logits of args.x: in args.out if the call stops there, else in scratch.
Matrix plan_router(Plan& plan, const MoeArgs& args);

}  // namespace narrowmm::cuda
