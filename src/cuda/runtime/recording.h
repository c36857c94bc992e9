// What a call put on its stream, kept so that an identical call need not be planned again.
#pragma once

#include <functional>
#include <vector>

namespace narrowmm::cuda {

// Takes the steps of Plan::run() and lt_gemm(), through which a GEMM or a layer does all its work.
// It holds addresses and sizes, never memory or its contents.
class Recording {
 public:
  using Step = std::function<void()>;

  // Runs `work`, and keeps the steps that it takes on this thread.
  explicit Recording(const std::function<void()>& work);

  // The one that this thread is making, or null.
  static Recording* current();
  void add(Step step) { steps_.push_back(std::move(step)); }

  void replay() const {
    for (const Step& step : steps_) step();
  }

 private:
  std::vector<Step> steps_;
};

}  // namespace narrowmm::cuda
