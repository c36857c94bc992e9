// Finding the fastest of a problem's configs.
#pragma once

#include <optional>

#include "cuda/runtime/plan.h"
#include "narrowmm/tuning.h"

namespace narrowmm::tuning {

struct Candidates {
  std::string problem;
  std::vector<std::string> configs;  // the default first
  // Is called on any thread. A config is skipped if this throws, or if its plan does not compile.
  std::function<cuda::Plan(const std::string&)> plan;
};

// Nothing if all were skipped.
std::optional<TuningResult> search(const Context& context, const Candidates& candidates,
                                   Workspace workspace, const TuningScope::Progress& progress);

}  // namespace narrowmm::tuning
