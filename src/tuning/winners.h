// This process's winners, read from the tuning file on first use. Thread-safe.
#pragma once

#include <optional>

#include "narrowmm/moe.h"
#include "narrowmm/tuning.h"

namespace narrowmm::tuning {

// The name under which a call's winner is kept. It depends on no address, and on the row count only
// through its bucket, so that a warm-up and the calls that it covers agree.
std::string problem_name(const Context& context, const GemmArgs& args);
std::string problem_name(const Context& context, const MoeArgs& args);

// Takes no lock.
bool has_winners();
uint64_t winner_changes();

std::optional<TuningResult> find_winner(const std::string& card, const std::string& problem);
void keep_winner(const std::string& card, const TuningResult& result);

}  // namespace narrowmm::tuning
