// The CUDA backend's functions of the same names, with tuned configs in place of the defaults.
#pragma once

#include "narrowmm/moe.h"

namespace narrowmm::tuning {

void gemm(const Context& context, const GemmArgs& args, Workspace workspace);
void moe(const Context& context, const MoeArgs& args, Workspace workspace);

// These cover the default too, which a call falls back on.
void prepare_gemm(const Context& context, const GemmArgs& args);
void prepare_moe(const Context& context, const std::vector<MoeArgs>& calls);

int64_t gemm_grid_blocks(const Context& context, const GemmArgs& args);

// Within an epoch, calls with equal arguments make equal launches. There is none while this thread
// tunes, or calls are logged.
std::optional<uint64_t> epoch();

}  // namespace narrowmm::tuning
