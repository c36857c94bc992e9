// Row counts that between them need every kernel that any smaller count needs.
#pragma once

#include <cstdint>
#include <vector>

namespace narrowmm::ops {

// The first and the last count of each bucket, from 1 to `max_rows`.
std::vector<int64_t> covering_row_counts(int64_t max_rows);

}  // namespace narrowmm::ops
