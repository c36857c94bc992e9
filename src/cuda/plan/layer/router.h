// A layer's router.
#pragma once

#include "cuda/runtime/plan.h"
#include "narrowmm/moe.h"

namespace narrowmm::cuda {

// Returns the FP32 logits of args.x: in args.out if the call stops there, else in scratch.
Matrix plan_router(Plan& plan, const MoeArgs& args);

// Whether the short kernel of decode/logits.cuh can make them, and its launch.
bool has_few_logits(const Plan& plan, const MoeArgs& args);
void plan_few_logits(Plan& plan, const MoeArgs& args, const Matrix& logits, bool releases_first);

}  // namespace narrowmm::cuda
