// The CUDA driver's entry points.
#pragma once

#include <cuda.h>

#include "cuda/runtime/shared_library.h"

namespace narrowmm::cuda {

// Symbols are named with their versions, so that newer headers cannot ask for a newer driver.
struct Driver {
  SharedLibrary library{{"libcuda.so.1"},
                        "Install NVIDIA's driver, release 580 or later; in a container, pass the "
                        "GPU through (docker run --gpus all)."};

  decltype(&cuInit) init = library["cuInit"];
  decltype(&cuDriverGetVersion) version = library["cuDriverGetVersion"];
  decltype(&cuGetErrorName) error_name = library["cuGetErrorName"];
  decltype(&cuGetErrorString) error_string = library["cuGetErrorString"];

  decltype(&cuDeviceGetCount) device_count = library["cuDeviceGetCount"];
  decltype(&cuDeviceGet) device = library["cuDeviceGet"];
  decltype(&cuDeviceGetName) device_name = library["cuDeviceGetName"];
  decltype(&cuDeviceGetAttribute) device_attribute = library["cuDeviceGetAttribute"];

  decltype(&cuDevicePrimaryCtxRetain) retain_primary_context = library["cuDevicePrimaryCtxRetain"];
  decltype(&cuCtxGetCurrent) current_context = library["cuCtxGetCurrent"];
  decltype(&cuCtxSetCurrent) set_context = library["cuCtxSetCurrent"];
  decltype(&cuCtxGetDevice) context_device = library["cuCtxGetDevice"];
  decltype(&cuCtxGetId) context_id = library["cuCtxGetId"];
  decltype(&cuStreamGetCtx_v2) stream_contexts = library["cuStreamGetCtx_v2"];
  decltype(&cuCtxFromGreenCtx) context_of_green = library["cuCtxFromGreenCtx"];
  decltype(&cuGreenCtxGetDevResource) green_resource = library["cuGreenCtxGetDevResource"];
  decltype(&cuOccupancyMaxPotentialClusterSize) largest_cluster =
      library["cuOccupancyMaxPotentialClusterSize"];

  decltype(&cuLibraryLoadData) load_library = library["cuLibraryLoadData"];
  decltype(&cuLibraryUnload) unload_library = library["cuLibraryUnload"];
  decltype(&cuLibraryGetKernel) library_kernel = library["cuLibraryGetKernel"];
  decltype(&cuKernelGetFunction) kernel_function = library["cuKernelGetFunction"];
  decltype(&cuKernelSetAttribute) set_kernel_attribute = library["cuKernelSetAttribute"];
  decltype(&cuLaunchKernelEx) launch = library["cuLaunchKernelEx"];
  decltype(&cuTensorMapEncodeTiled) encode_tensor_map = library["cuTensorMapEncodeTiled"];

  decltype(&cuStreamIsCapturing) is_capturing = library["cuStreamIsCapturing"];
  decltype(&cuThreadExchangeStreamCaptureMode) exchange_capture_mode =
      library["cuThreadExchangeStreamCaptureMode"];
  decltype(&cuStreamSynchronize) synchronize_stream = library["cuStreamSynchronize"];

  decltype(&cuMemAlloc_v2) allocate = library["cuMemAlloc_v2"];
  decltype(&cuMemFree_v2) free = library["cuMemFree_v2"];
  decltype(&cuMemsetD8Async) fill = library["cuMemsetD8Async"];
  decltype(&cuMemcpyAsync) copy = library["cuMemcpyAsync"];

  decltype(&cuEventCreate) create_event = library["cuEventCreate"];
  decltype(&cuEventDestroy_v2) destroy_event = library["cuEventDestroy_v2"];
  decltype(&cuEventRecord) record_event = library["cuEventRecord"];
  CUresult (*elapsed_milliseconds)(float*, CUevent, CUevent) = library["cuEventElapsedTime"];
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
