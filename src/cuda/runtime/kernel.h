// Kernels in memory. Each is compiled and loaded once per device, and is never unloaded, because it
// may be running or be part of a graph. A loaded kernel serves every context on its device.
#pragma once

#include <atomic>
#include <mutex>
#include <vector>

#include "cuda/runtime/compiler.h"
#include "cuda/runtime/device.h"

namespace narrowmm::cuda {

// How many kernels to compile at once: one per usable core, up to a bound that limits memory.
size_t compiler_threads();

class Kernel {
 public:
  // The one object for this name on this device.
  static Kernel& find(const Device& device, const KernelName& name, size_t params_bytes);

  // Compiles those that need it, in parallel.
  static void compile_all(std::vector<Kernel*> kernels);

  Kernel(const Device& device, KernelName name, size_t params_bytes)
      : device_(device), name_(std::move(name)), params_bytes_(params_bytes) {}

  const KernelName& name() const { return name_; }
  bool is_compiled() const { return compiled_; }

  // The rest is for a compiled kernel.
  void check_fit(const LaunchShape& shape) const;
  // Loads it into the current context, whose id is `context`, and allows it that much dynamic
  // shared memory, if that is still to do.
  CUfunction function(uint64_t context, int shared_bytes);

 private:
  static constexpr uint64_t kNoContext = UINT64_MAX;

  void compile_once();
  void load();

  const Device& device_;
  const KernelName name_;
  const size_t params_bytes_;

  // Each atomic publishes the members above it. Writers hold the mutex.
  std::mutex mutex_;
  Binary binary_;
  int static_shared_bytes_ = 0;
  std::atomic<bool> compiled_ = false;
  CUkernel handle_ = nullptr;
  std::atomic<int> allowed_shared_bytes_ = -1;
  // Kept for the first context to ask. The driver would launch handle_ too, but takes longer.
  CUfunction first_function_ = nullptr;
  std::atomic<uint64_t> first_context_ = kNoContext;
};

}  // namespace narrowmm::cuda
