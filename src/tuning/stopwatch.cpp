#include "tuning/stopwatch.h"

#include <algorithm>
#include <cmath>

namespace narrowmm::tuning {
namespace {

using cuda::check;
using cuda::driver;

constexpr int kWarmUps = 5;
constexpr size_t kRuns = 10;
// Enough to empty L2, and to keep the GPU busy while the host launches the call.
constexpr int64_t kFlushBytes = int64_t{256} << 20;

}  // namespace

Stopwatch::Stopwatch(const Context& context)
    : context_(context), guard_(context.device), flush_(context, kFlushBytes) {
  for (size_t i = 0; i < 2 * kRuns; ++i) {
    CUevent event = nullptr;
    check(driver().create_event(&event, CU_EVENT_DEFAULT), "creating an event");
    events_.emplace_back(event, driver().destroy_event);
  }
}

void Stopwatch::record(const Event& event) const {
  check(driver().record_event(event.get(), static_cast<CUstream>(context_.stream)),
        "recording an event");
}

double Stopwatch::microseconds(const std::function<void()>& call) const {
  for (int i = 0; i < kWarmUps; ++i) call();
  for (size_t i = 0; i < kRuns; ++i) {
    cuda::fill_bytes(context_, flush_.data(), 0, kFlushBytes);
    record(events_[2 * i]);
    call();
    record(events_[2 * i + 1]);
  }
  cuda::synchronize(context_);
  float times[kRuns];
  for (size_t i = 0; i < kRuns; ++i) {
    check(driver().elapsed_milliseconds(&times[i], events_[2 * i].get(), events_[2 * i + 1].get()),
          "reading an event");
  }
  std::sort(times, times + kRuns);
  const double median = (times[(kRuns - 1) / 2] + times[kRuns / 2]) / 2.0;
  return std::round(median * 1e5) / 100;
}

}  // namespace narrowmm::tuning
