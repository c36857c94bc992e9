// The calls that one call stands for when it is sized or compiled ahead: those with the same shapes
// and options that may need other kernels or more scratch. Their pointers lead nowhere.
#pragma once

#include <vector>

#include "narrowmm/moe.h"

namespace narrowmm::ops {

// From each source of routing that the layer can take; the first is its usual one.
std::vector<MoeArgs> with_any_routing(const MoeArgs& args);

// With the views that a caller brings to each call both aligned and not.
std::vector<MoeArgs> with_any_views(const MoeArgs& args);
std::vector<GemmArgs> with_any_views(const GemmArgs& args);

}  // namespace narrowmm::ops
