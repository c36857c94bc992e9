// The CUDA driver's entry points.
#pragma once

#include <cuda.h>

#include "cuda/runtime/shared_library.h"

namespace narrowmm::cuda {

// Symbols are named with their versions, so that newer headers cannot ask for a newer driver.
struct Driver {
  Driver();

  SharedLibrary library{{"libcuda.so.1"},
                        "Install NVIDIA's driver, release 580 or later; in a container, pass the "
                        "GPU through (docker run --gpus all)."};

  NARROWMM_ENTRY(init, cuInit);
  NARROWMM_ENTRY(version, cuDriverGetVersion);
  NARROWMM_ENTRY(error_name, cuGetErrorName);
  NARROWMM_ENTRY(error_string, cuGetErrorString);

  NARROWMM_ENTRY(device_count, cuDeviceGetCount);
  NARROWMM_ENTRY(device, cuDeviceGet);
  NARROWMM_ENTRY(device_name, cuDeviceGetName);
  NARROWMM_ENTRY(device_attribute, cuDeviceGetAttribute);

  NARROWMM_ENTRY(retain_primary_context, cuDevicePrimaryCtxRetain);
  NARROWMM_ENTRY(current_context, cuCtxGetCurrent);
  NARROWMM_ENTRY(set_context, cuCtxSetCurrent);
  NARROWMM_ENTRY(context_device, cuCtxGetDevice);
  NARROWMM_ENTRY(context_id, cuCtxGetId);
  NARROWMM_ENTRY(stream_contexts, cuStreamGetCtx_v2);
  NARROWMM_ENTRY(context_of_green, cuCtxFromGreenCtx);
  NARROWMM_ENTRY(green_resource, cuGreenCtxGetDevResource);
  NARROWMM_ENTRY(largest_cluster, cuOccupancyMaxPotentialClusterSize);

  NARROWMM_ENTRY(load_library, cuLibraryLoadData);
  NARROWMM_ENTRY(unload_library, cuLibraryUnload);
  NARROWMM_ENTRY(library_kernel, cuLibraryGetKernel);
  NARROWMM_ENTRY(kernel_function, cuKernelGetFunction);
  NARROWMM_ENTRY(set_kernel_attribute, cuKernelSetAttribute);
  NARROWMM_ENTRY(launch, cuLaunchKernelEx);
  NARROWMM_ENTRY(encode_tensor_map, cuTensorMapEncodeTiled);

  NARROWMM_ENTRY(is_capturing, cuStreamIsCapturing);
  NARROWMM_ENTRY(exchange_capture_mode, cuThreadExchangeStreamCaptureMode);
  NARROWMM_ENTRY(synchronize_stream, cuStreamSynchronize);

  NARROWMM_ENTRY(allocate, cuMemAlloc_v2);
  NARROWMM_ENTRY(free, cuMemFree_v2);
  NARROWMM_ENTRY(fill, cuMemsetD8Async);
  NARROWMM_ENTRY(copy, cuMemcpyAsync);

  NARROWMM_ENTRY(create_event, cuEventCreate);
  NARROWMM_ENTRY(destroy_event, cuEventDestroy_v2);
  NARROWMM_ENTRY(record_event, cuEventRecord);
  NARROWMM_ENTRY(elapsed_milliseconds, cuEventElapsedTime);
};

// Loaded and initialised. Throws std::runtime_error, with the remedy, if that fails.
const Driver& driver();

[[noreturn]] void throw_driver_error(CUresult result, const std::string& action);

inline void check(CUresult result, const char* action) {
  if (result != CUDA_SUCCESS) throw_driver_error(result, action);
}

// While one lives, this thread's set-up calls cannot invalidate anyone's graph capture.
class RelaxedCapture {
 public:
  RelaxedCapture() { check(driver().exchange_capture_mode(&mode_), "relaxing graph capture"); }
  ~RelaxedCapture() { driver().exchange_capture_mode(&mode_); }
  RelaxedCapture(const RelaxedCapture&) = delete;
  RelaxedCapture& operator=(const RelaxedCapture&) = delete;

 private:
  CUstreamCaptureMode mode_ = CU_STREAM_CAPTURE_MODE_RELAXED;
};

}  // namespace narrowmm::cuda
