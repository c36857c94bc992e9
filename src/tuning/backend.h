// Plans with tuned configs in place of the defaults. Args is GemmArgs or MoeArgs.
#pragma once

#include <optional>

#include "cuda/runtime/plan.h"
#include "narrowmm/moe.h"

namespace narrowmm::tuning {

// With the winner that is kept for this problem, if there is one and it can run the call.
template <class Args>
cuda::Plan plan(const Context& context, const Args& args);

// Tunes first, if this thread is in a TuningScope.
template <class Args>
void run(const Context& context, const Args& args, Workspace workspace);

// Compiles and loads the kernels of all the calls' plans.
template <class Args>
void prepare(const Context& context, const std::vector<Args>& calls);

// Within an epoch, equal arguments give equal plans. There is none while this thread tunes, or
// calls are logged.
std::optional<uint64_t> epoch();

}  // namespace narrowmm::tuning
