// Where a call runs, and the memory that it may use.
//
// Every call checks its arguments before any launch and throws std::invalid_argument with the
// cause; driver and compiler failures throw std::runtime_error. CUDA calls are asynchronous on
// `stream`, allocate no device memory and may be captured in a graph. All calls are thread-safe.
#pragma once

#include <cstdint>

namespace narrowmm {

enum class Backend : int32_t { kCpu, kCuda };

// As a device index: plan and compile for an H100 that need not be present. Nothing can be run.
inline constexpr int32_t kOfflineDevice = -1;

struct Context {
  Backend backend = Backend::kCpu;
  int32_t device = 0;
  void* stream = nullptr;        // a CUstream or cudaStream_t
  int32_t max_sms = 0;           // leave the other SMs free; 0 uses all
  bool dependent_launch = true;  // let a kernel start while its predecessor drains
};

// Scratch for one call at a time, on the call's device, with any contents and alignment.
struct Workspace {
  void* data = nullptr;
  int64_t bytes = 0;
};

}  // namespace narrowmm
