#include "tuning/search.h"

#include <algorithm>
#include <cmath>
#include <future>

#include "cuda/runtime/kernel.h"
#include "cuda/runtime/settings.h"
#include "cuda/runtime/stream.h"

namespace narrowmm::tuning {
namespace {

using cuda::check;
using cuda::driver;

// A smaller gain over the default is taken for noise.
constexpr double kLeastGain = 1.02;
constexpr int kWarmUps = 5;
constexpr size_t kRuns = 10;
// Enough to empty L2, and to keep the GPU busy while the host launches the call.
constexpr int64_t kFlushBytes = int64_t{256} << 20;

// The median GPU time of a call with a cold L2, as a model's layers meet it. Waits for the stream.
double microseconds(const Context& context, void* flush, const std::function<void()>& call) {
  std::vector<std::shared_ptr<CUevent_st>> events;
  for (size_t i = 0; i < 2 * kRuns; ++i) {
    CUevent event = nullptr;
    check(driver().create_event(&event, CU_EVENT_DEFAULT), "creating an event");
    events.emplace_back(event, driver().destroy_event);
  }
  auto* const stream = static_cast<CUstream>(context.stream);
  for (int i = 0; i < kWarmUps; ++i) call();
  for (size_t i = 0; i < kRuns; ++i) {
    cuda::fill_bytes(context, flush, 0, kFlushBytes);
    check(driver().record_event(events[2 * i].get(), stream), "recording an event");
    call();
    check(driver().record_event(events[2 * i + 1].get(), stream), "recording an event");
  }
  cuda::synchronize(context);
  float times[kRuns];
  for (size_t i = 0; i < kRuns; ++i) {
    check(driver().elapsed_milliseconds(&times[i], events[2 * i].get(), events[2 * i + 1].get()),
          "reading an event");
  }
  std::sort(times, times + kRuns);
  const double median = (times[(kRuns - 1) / 2] + times[kRuns / 2]) / 2.0;
  return std::round(median * 1e5) / 100;
}

// Runs on a thread of its own, in the caller's context.
bool try_prepare(CUcontext context, const Candidates& candidates, const std::string& config) {
  try {
    check(driver().set_context(context), "setting the context");
    cuda::Plan::prepare({{candidates.plan(config)}});
    return true;
  } catch (const std::exception& error) {
    cuda::print_line("warning: tuning skips " + config + ": " + error.what());
    return false;
  }
}

}  // namespace

std::optional<TuningResult> search(const Context& context, const Candidates& candidates,
                                   Workspace workspace, const TuningScope::Progress& progress) {
  const cuda::ContextGuard guard(context.device);
  const cuda::DeviceBuffer flush(context, kFlushBytes);
  const size_t total = candidates.configs.size();
  const size_t group = cuda::compiler_threads();
  const auto report = [&](size_t done) {
    if (progress) progress({candidates.problem, static_cast<int>(done), static_cast<int>(total)});
  };

  std::optional<TuningResult> best;
  std::optional<TuningResult> standard;
  std::vector<std::future<bool>> ready;
  for (size_t i = 0; i < total; ++i) {
    report(i);
    if (i % group == 0) {
      // A group is compiled in parallel, and then timed while the host is quiet.
      for (const std::string& config :
           std::span(candidates.configs).subspan(i, std::min(group, total - i))) {
        ready.push_back(std::async(std::launch::async, try_prepare, guard.current(),
                                   std::cref(candidates), config));
      }
      for (const auto& pending : std::span(ready).subspan(i)) pending.wait();
    }
    if (!ready[i].get()) continue;
    const std::string& config = candidates.configs[i];
    const double time =
        microseconds(context, flush.data(), [&] { candidates.plan(config).run(workspace); });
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
