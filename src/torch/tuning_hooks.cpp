// Tuning for python/narrowmm/_native/tuning.py. These are C functions rather than ops, because an
// op cannot call back into Python, and a progress bar and Ctrl-C need that.
#include <stdexcept>

#include "narrowmm/tuning.h"

extern "C" {

struct NarrowmmStep {
  const char* problem;
  int done;
  int total;
};

// Returns whether to go on.
using NarrowmmProgress = bool (*)(const NarrowmmStep* step);
using NarrowmmResult = void (*)(const char* problem, const char* config, double microseconds,
                                double default_microseconds);

void* narrowmm_begin_tuning(NarrowmmProgress progress) {
  return new narrowmm::TuningScope([progress](const narrowmm::TuningProgress& now) {
    const NarrowmmStep step{now.problem.c_str(), now.done, now.total};
    if (!progress(&step)) {
      throw std::runtime_error("tuning was interrupted");
    }
  });
}

void narrowmm_end_tuning(void* begun, NarrowmmResult take) {
  const auto* scope = static_cast<narrowmm::TuningScope*>(begun);
  for (const narrowmm::TuningResult& result : scope->results()) {
    take(result.problem.c_str(), result.config.c_str(), result.microseconds,
         result.default_microseconds);
  }
  delete scope;
}

// `path` is absolute.
void narrowmm_use_tuning_file(const char* path) { narrowmm::use_tuning_file(path); }

// Valid until this thread's next call.
const char* narrowmm_tuning_file() {
  thread_local std::string path;
  path = narrowmm::tuning_file();
  return path.c_str();
}
}
