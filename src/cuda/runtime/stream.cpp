#include "cuda/runtime/stream.h"

#include "cuda/runtime/device.h"

namespace narrowmm::cuda {
namespace {

CUstream stream_of(const Context& context) { return static_cast<CUstream>(context.stream); }
CUdeviceptr address_of(const void* data) { return reinterpret_cast<CUdeviceptr>(data); }

}  // namespace

bool is_capturing(const Context& context) {
  const ContextGuard guard(context.device);
  CUstreamCaptureStatus status = CU_STREAM_CAPTURE_STATUS_NONE;
  check(driver().is_capturing(stream_of(context), &status), "asking about graph capture");
  return status != CU_STREAM_CAPTURE_STATUS_NONE;
}

void synchronize(const Context& context) {
  const ContextGuard guard(context.device);
  check(driver().synchronize_stream(stream_of(context)), "waiting for the stream");
}

void fill_bytes(const Context& context, void* data, uint8_t value, int64_t bytes) {
  if (bytes == 0) return;
  const ContextGuard guard(context.device);
  check(driver().fill(address_of(data), value, bytes, stream_of(context)), "filling memory");
}

void copy_bytes(const Context& context, void* to, const void* from, int64_t bytes) {
  if (bytes == 0) return;
  const ContextGuard guard(context.device);
  check(driver().copy(address_of(to), address_of(from), bytes, stream_of(context)),
        "copying memory");
}

DeviceBuffer::DeviceBuffer(const Context& context, int64_t bytes) : context_(context) {
  if (bytes == 0) return;
  const ContextGuard guard(context.device);
  const RelaxedCapture relaxed;
  CUdeviceptr address = 0;
  if (const CUresult result = driver().allocate(&address, bytes); result != CUDA_SUCCESS) {
    throw_driver_error(result, "allocating " + std::to_string(bytes) + " bytes");
  }
  data_ = reinterpret_cast<void*>(address);
}

DeviceBuffer::~DeviceBuffer() {
  if (data_ == nullptr) return;
  try {
    const ContextGuard guard(context_.device);
    const RelaxedCapture relaxed;
    driver().synchronize_stream(stream_of(context_));
    driver().free(address_of(data_));
  } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch)
    // The context is gone, and its memory with it.
  }
}

}  // namespace narrowmm::cuda
