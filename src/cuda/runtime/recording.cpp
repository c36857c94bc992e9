#include "cuda/runtime/recording.h"

#include <algorithm>
#include <utility>

namespace narrowmm::cuda {
namespace {

thread_local Recording* being_made = nullptr;

}  // namespace

Recording::Recording(const std::function<void()>& plan) {
  struct Scope {
    Recording* outer;
    ~Scope() { being_made = outer; }
  };
  const Scope scope{std::exchange(being_made, this)};
  plan();
}

Recording* Recording::current() { return being_made; }

void Recording::add(Step step, int64_t workspace_bytes) {
  steps_.push_back(std::move(step));
  workspace_bytes_ = std::max(workspace_bytes_, workspace_bytes);
}

}  // namespace narrowmm::cuda
