// Sorting as the layer calls it.
#pragma once

#include "narrowmm/routing.h"

namespace narrowmm::cpu {

constexpr int32_t local_batches(const Placement& placement) {
  return placement.local_experts + placement.shared_experts;
}

// sort_slots(), with local_batches() integers of scratch. Outputs that are null are skipped.
void sort_with_cursors(const SortArgs& args, int32_t* cursors, const uint8_t* padding = nullptr);

int64_t id_of(const Choices& choices, int64_t index);

}  // namespace narrowmm::cpu
