// Finding the fastest of a problem's configs.
#pragma once

#include <optional>

#include "narrowmm/context.h"
#include "narrowmm/tuning.h"

namespace narrowmm::tuning {

struct Candidates {
  std::string problem;
  std::vector<std::string> configs;  // the default first
  // Compiles a config, on any thread. One that throws is skipped.
  std::function<void(const std::string&)> prepare;
  std::function<void(const std::string&)> run;
};

// Nothing if no config could be prepared.
std::optional<TuningResult> search(const Context& context, const Candidates& candidates,
                                   const TuningScope::Progress& progress);

}  // namespace narrowmm::tuning
