// The calls that one call stands for when it is sized or compiled ahead: those with the same shapes
// and options that may need other kernels or more scratch. Their pointers lead nowhere.
#pragma once

#include <vector>

#include "narrowmm/moe.h"

namespace narrowmm::ops {

// The first and the last count of each bucket of rows, from 1 to `max_rows`. Between them they need
// every kernel that any smaller count needs.
std::vector<int64_t> covering_row_counts(int64_t max_rows);

// With each source of routing that the layer can take, and with the views that a caller brings to
// each call both aligned and not.
std::vector<MoeArgs> variants_of(const MoeArgs& args);
std::vector<GemmArgs> variants_of(const GemmArgs& args);

}  // namespace narrowmm::ops
