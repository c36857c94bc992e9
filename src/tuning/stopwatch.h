// GPU time of a call with a cold L2, as a model's layers meet it.
#pragma once

#include <functional>
#include <memory>
#include <vector>

#include "cuda/runtime/device.h"
#include "cuda/runtime/stream.h"

namespace narrowmm::tuning {

class Stopwatch {
 public:
  explicit Stopwatch(const Context& context);

  // The median of ten runs after five warm-ups. Waits for the stream.
  double microseconds(const std::function<void()>& call) const;

 private:
  using Event = std::unique_ptr<CUevent_st, CUresult (*)(CUevent)>;

  void record(const Event& event) const;

  Context context_;
  cuda::ContextGuard guard_;
  cuda::DeviceBuffer flush_;
  std::vector<Event> events_;
};

}  // namespace narrowmm::tuning
