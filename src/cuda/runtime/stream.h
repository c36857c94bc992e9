// Memory and waiting, for the few operations that are documented to allocate or to block.
// gemm() and moe() use these only while tuning.
#pragma once

#include <cstdint>

#include "narrowmm/context.h"

namespace narrowmm::cuda {

bool is_capturing(const Context& context);
void synchronize(const Context& context);

// In the stream's order. Either side of a copy may be on the host.
void fill_bytes(const Context& context, void* data, uint8_t value, int64_t bytes);
void copy_bytes(const Context& context, void* to, const void* from, int64_t bytes);

// Waits for the stream before it frees.
class DeviceBuffer {
 public:
  DeviceBuffer(const Context& context, int64_t bytes);
  ~DeviceBuffer();
  DeviceBuffer(const DeviceBuffer&) = delete;
  DeviceBuffer& operator=(const DeviceBuffer&) = delete;

  void* data() const { return data_; }

 private:
  Context context_;
  void* data_ = nullptr;
};

}  // namespace narrowmm::cuda
