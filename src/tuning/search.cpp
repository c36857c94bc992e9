#include "tuning/search.h"

#include <algorithm>
#include <future>

#include "cuda/runtime/kernel.h"
#include "cuda/runtime/settings.h"
#include "tuning/stopwatch.h"

namespace narrowmm::tuning {
namespace {

// A smaller gain over the default is taken for noise.
constexpr double kLeastGain = 1.02;

// Runs on a thread of its own, in the caller's context.
bool try_prepare(CUcontext context, const Candidates& candidates, const std::string& config) {
  try {
    cuda::check(cuda::driver().set_context(context), "setting the context");
    candidates.prepare(config);
    return true;
  } catch (const std::exception& error) {
    cuda::print_line("warning: tuning skips " + config + ": " + error.what());
    return false;
  }
}

// A group is compiled in parallel, and then timed while the host is quiet.
std::vector<bool> prepare_group(CUcontext context, const Candidates& candidates, size_t first,
                                size_t count) {
  std::vector<std::future<bool>> pending;
  for (size_t i = first; i < first + count; ++i) {
    pending.push_back(std::async(std::launch::async, try_prepare, context, std::cref(candidates),
                                 std::cref(candidates.configs[i])));
  }
  std::vector<bool> ready(count);
  for (size_t i = 0; i < count; ++i) ready[i] = pending[i].get();
  return ready;
}

}  // namespace

std::optional<TuningResult> search(const Context& context, const Candidates& candidates,
                                   const TuningScope::Progress& progress) {
  const cuda::ContextGuard guard(context.device);
  const Stopwatch stopwatch(context);
  const size_t total = candidates.configs.size();
  const size_t group = cuda::compiler_threads();
  const auto report = [&](size_t done) {
    if (progress) progress({candidates.problem, static_cast<int>(done), static_cast<int>(total)});
  };

  std::optional<TuningResult> best;
  std::optional<TuningResult> standard;
  std::vector<bool> ready;
  for (size_t i = 0; i < total; ++i) {
    report(i);
    if (i % group == 0) {
      ready = prepare_group(guard.current(), candidates, i, std::min(group, total - i));
    }
    if (!ready[i % group]) continue;
    const std::string& config = candidates.configs[i];
    const double time = stopwatch.microseconds([&] { candidates.run(config); });
    if (cuda::settings().log) cuda::print_line(config + ": " + std::to_string(time) + " us");
    if (i == 0) standard = TuningResult{candidates.problem, config, time, time};
    if (!best || time < best->microseconds) {
      best = TuningResult{candidates.problem, config, time, standard ? standard->microseconds : 0};
    }
  }
  report(total);
  const bool keeps_default = standard && best->microseconds * kLeastGain > standard->microseconds;
  return keeps_default ? standard : best;
}

}  // namespace narrowmm::tuning
