// What a GEMM and a layer check alike: format pairs, weights, activation and options.
#pragma once

#include "narrowmm/gemm.h"
#include "ops/views.h"

namespace narrowmm::ops {

// Refuses, with the nearest supported pair, tokens that cannot meet these weights.
void check_pair(Name weights_name, Format tokens, Format weights);

void check_projection(Name name, const Projection& projection, Format tokens);
// Also checks the activation, and that there is a gate exactly if it takes one.
void check_gate(Name up_name, const Projection& gate, const Projection& up,
                const Activation& activation, Format tokens);
// Quantised tokens must share their scale blocks' bounds with the weights.
void check_token_phase(const char* function, const Matrix& x, const Matrix& weights);
void check_options(const char* function, const Context& context, const GemmOptions& options,
                   Format tokens);

// The one config of the CPU backend.
inline constexpr const char* kCpuConfig = "cpu";

}  // namespace narrowmm::ops
