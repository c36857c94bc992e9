// For tests on a real device.
#pragma once

#include <gmock/gmock.h>

#include <list>
#include <vector>

#include "cuda/runtime/stream.h"
#include "narrowmm/system.h"

namespace narrowmm {

class GpuTest : public testing::Test {
 protected:
  void SetUp() override {
    const SystemInfo info = system_info();
    if (info.devices.empty()) GTEST_SKIP() << "no CUDA device: " << info.driver.description;
    if (!info.devices[0].usable) GTEST_SKIP() << info.devices[0].description;
  }

  Workspace allocate(int64_t bytes) {
    void* data = buffers_.emplace_back(context, bytes).data();
    cuda::fill_bytes(context, data, 0xFF, bytes);
    return {data, bytes};
  }

  template <class T>
  T* upload(const std::vector<T>& values) {
    const Workspace memory = allocate(values.size() * sizeof(T));
    cuda::copy_bytes(context, memory.data, values.data(), memory.bytes);
    cuda::synchronize(context);
    return static_cast<T*>(memory.data);
  }

  template <class T>
  std::vector<T> download(const void* data, int64_t count) {
    std::vector<T> values(count);
    cuda::copy_bytes(context, values.data(), data, count * sizeof(T));
    cuda::synchronize(context);
    return values;
  }

  Context context{.backend = Backend::kCuda};

 private:
  std::list<cuda::DeviceBuffer> buffers_;
};

}  // namespace narrowmm
