// This process's winners, read from the tuning file on first use. Thread-safe.
#pragma once

#include <optional>

#include "narrowmm/tuning.h"

namespace narrowmm::tuning {

// Takes no lock.
bool has_winners();
uint64_t winner_changes();

std::optional<TuningResult> find_winner(const std::string& card, const std::string& problem);
void keep_winner(const std::string& card, const TuningResult& result);

}  // namespace narrowmm::tuning
