// Checks of routing and of expert placement, for the stages and for the layer.
#pragma once

#include "narrowmm/routing.h"

namespace narrowmm::ops {

void check_routing(const char* function, const Routing& routing, const Matrix& logits);
void check_choices(const char* function, const Choices& choices);
void check_placement(const char* function, const Placement& placement, int64_t tokens,
                     int32_t top_k);

}  // namespace narrowmm::ops
