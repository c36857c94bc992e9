// fast_sum: the second GEMM adds its weighted rows onto the layer's output with atomics. Its tiles
// then run slab by slab, a slab being a range of the output's columns that stays in L2.
#pragma once

#include "cuda/plan/gemm/launch.h"
#include "cuda/plan/steps/support.h"

namespace narrowmm::cuda {

// Changes `second` so, and returns true, if the call allows it and it saves time.
bool sum_in_gemm(const Plan& plan, const MoeArgs& args, const Dispatch& dispatch,
                 const TileConfig& config, GemmLaunch& second);

void plan_clear(Plan& plan, const Matrix& out, stages::LaunchOrder order);

}  // namespace narrowmm::cuda
