// The tiles that are worth trying: those that won, or came close, on some shape.
#pragma once

#include "cuda/plan/gemm/config_cost.h"

namespace narrowmm::cuda {

// The tiles to consider, without their stage counts. Some may not be valid.
std::vector<Candidate> candidates(int tokens, const GemmProblem& problem, const Card& card);

}  // namespace narrowmm::cuda
