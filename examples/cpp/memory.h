// Memory that both the host and the context's device can use, freed with this object.
//
// A real program has cudaMalloc or an allocator of its own. This one asks the driver directly for
// managed memory, so that the examples build and run where there is no CUDA.
#pragma once

#include <dlfcn.h>

#include <cstdlib>
#include <stdexcept>
#include <string>
#include <vector>

#include "narrowmm/context.h"

class Memory {
 public:
  explicit Memory(const narrowmm::Context& context) {
    if (context.backend == narrowmm::Backend::kCpu) return;
    driver_ = dlopen("libcuda.so.1", RTLD_LAZY);
    if (driver_ == nullptr) throw std::runtime_error(dlerror());
    int device = 0;
    void* primary = nullptr;
    call("cuInit", 0U);
    call("cuDeviceGet", &device, context.device);
    call("cuDevicePrimaryCtxRetain", &primary, device);
    call("cuCtxSetCurrent", primary);
  }

  ~Memory() {
    for (void* block : blocks_) {
      driver_ == nullptr ? std::free(block) : void(try_call("cuMemFree_v2", block));
    }
  }

  Memory(const Memory&) = delete;
  Memory& operator=(const Memory&) = delete;

  template <class T = char>
  T* allocate(int64_t count) {
    constexpr unsigned kAttachGlobal = 1;
    const size_t bytes = count * sizeof(T);
    if (bytes == 0) return nullptr;
    void* block = nullptr;
    if (driver_ != nullptr) {
      call("cuMemAllocManaged", &block, bytes, kAttachGlobal);
    } else if ((block = std::malloc(bytes)) == nullptr) {
      throw std::bad_alloc();
    }
    return static_cast<T*>(blocks_.emplace_back(block));
  }

  // Before the host reads a result.
  void synchronize() const {
    if (driver_ != nullptr) call("cuCtxSynchronize");
  }

 private:
  template <class... Arguments>
  int try_call(const char* name, Arguments... arguments) const {
    return reinterpret_cast<int (*)(Arguments...)>(dlsym(driver_, name))(arguments...);
  }

  template <class... Arguments>
  void call(const char* name, Arguments... arguments) const {
    if (const int error = try_call(name, arguments...); error != 0) {
      throw std::runtime_error(std::string(name) + " gave error " + std::to_string(error));
    }
  }

  void* driver_ = nullptr;
  std::vector<void*> blocks_;
};
