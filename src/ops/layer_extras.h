// Checks of what a layer takes and gives besides its tokens, experts and routing.
#pragma once

#include "narrowmm/moe.h"

namespace narrowmm::ops {

// Everything but the pointers, and `out`. The rest of `args` has been checked.
void check_layer_extras(const MoeArgs& args);

// Why the router cannot take this call's tokens, or null.
const char* obstacle_to_router(const MoeArgs& args);

}  // namespace narrowmm::ops
