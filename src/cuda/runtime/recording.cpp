#include "cuda/runtime/recording.h"

#include <utility>

namespace narrowmm::cuda {
namespace {

thread_local Recording* being_made = nullptr;

}  // namespace

Recording::Recording(const std::function<void()>& work) {
  struct Scope {
    Recording* outer;
    ~Scope() { being_made = outer; }
  };
  const Scope scope{std::exchange(being_made, this)};
  work();
}

Recording* Recording::current() { return being_made; }

}  // namespace narrowmm::cuda
