// The checks of a call's parts that more than one file needs. views.h has those of single views.
#pragma once

#include "narrowmm/moe.h"
#include "ops/views.h"

namespace narrowmm::ops {

void check_activation(const char* function, const Activation& activation);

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

void check_routing(const char* function, const Routing& routing, const Matrix& logits);
void check_choices(const char* function, const Choices& choices);
void check_placement(const char* function, const Placement& placement, int64_t tokens,
                     int32_t top_k);

// The rest of a layer whose tokens, experts and routing have been checked. Follows no pointer.
void check_layer_extras(const MoeArgs& args);

// Why the router cannot take this call's tokens, or null.
const char* obstacle_to_router(const MoeArgs& args);

}  // namespace narrowmm::ops
