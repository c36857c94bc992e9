// The check of an Activation against what its kind takes.
#pragma once

#include "narrowmm/activation.h"

namespace narrowmm::ops {

void check_activation(const char* function, const Activation& activation);

}  // namespace narrowmm::ops
