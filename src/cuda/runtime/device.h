// Devices and their contexts.
#pragma once

#include <string>

#include "cuda/runtime/driver.h"
#include "cuda/runtime/plan.h"

namespace narrowmm::cuda {

inline constexpr int kMaxDevices = 64;

struct Device {
  int index = kOfflineDevice;
  CUdevice handle = 0;
  Card card;  // of all of it
  bool under_mps = false;
  std::string architecture;  // what its kernels are compiled for: "sm_90a"

  bool offline() const { return index == kOfflineDevice; }
};

int device_count();

// Lives as long as the process. Throws like card_of().
const Device& device_at(int index);

// A later context may have the same address, but never the same id.
uint64_t id_of(CUcontext context);

// Makes sure that this thread has a context on the device: its current one if that will do, else
// the primary one. A context on another device is put back afterwards.
class ContextGuard {
 public:
  explicit ContextGuard(int device_index);
  ~ContextGuard();
  ContextGuard(const ContextGuard&) = delete;
  ContextGuard& operator=(const ContextGuard&) = delete;

  CUcontext current() const { return current_; }
  uint64_t id() const { return id_of(current_); }

 private:
  CUcontext current_ = nullptr;
  CUcontext displaced_ = nullptr;
};

}  // namespace narrowmm::cuda
