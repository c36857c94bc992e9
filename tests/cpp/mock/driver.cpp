#include <cstdlib>
#include <cstring>
#include <list>

#include "mock.h"

#undef cuEventElapsedTime

struct CUctx_st {
  int device;
  int green_sms = 0;  // 0 unless it is a green context
  int cluster_blocks = 8;
};
struct CUkern_st {
  std::string name;
  int shared_limit[4] = {};
};
struct CUfunc_st {
  CUkernel kernel;
  CUcontext context;
};
struct CUlib_st {
  CUkern_st kernel;
};
struct CUevent_st {
  double microseconds = 0;
};

namespace {

constexpr int kDevices = 4;
constexpr int kCapabilities[kDevices] = {90, 90, 89, 75};

CUctx_st primary_contexts[kDevices] = {{0}, {1}, {2}, {3}};
thread_local CUcontext current = nullptr;
thread_local CUstreamCaptureMode capture_mode = CU_STREAM_CAPTURE_MODE_GLOBAL;
double clock_microseconds = 0;
auto& functions = *new std::list<CUfunc_st>;
auto& libraries = *new std::list<CUlib_st>;

template <class T, class Value>
CUresult give(T* out, Value value) {
  *out = value;
  return CUDA_SUCCESS;
}

// Only a green context's stream is a real object: it is the context itself.
auto& green_contexts = *new std::list<CUctx_st>;

CUcontext context_of(CUstream stream) {
  for (CUctx_st& green : green_contexts) {
    if (mock::stream_in(&green) == stream) return &green;
  }
  return current;
}

CUresult need_context() { return current != nullptr ? CUDA_SUCCESS : CUDA_ERROR_INVALID_CONTEXT; }

// Stricter than the real driver: no set-up call passes under capture, unless it is relaxed.
bool breaks_capture() {
  return mock::state().capturing && capture_mode != CU_STREAM_CAPTURE_MODE_RELAXED;
}

}  // namespace

mock::State& mock::state() {
  static State instance;
  return instance;
}

CUcontext mock::new_context(int device) {
  static std::list<CUctx_st> contexts;
  return &contexts.emplace_back(CUctx_st{device});
}

CUcontext mock::new_green_context(int device, int sms, int cluster_blocks) {
  return &green_contexts.emplace_back(CUctx_st{device, sms, cluster_blocks});
}

CUresult cuInit(unsigned) { return CUDA_SUCCESS; }
CUresult cuDriverGetVersion(int* version) { return give(version, 13000); }
CUresult cuGetErrorName(CUresult, const char** name) { return give(name, "MOCK_ERROR"); }
CUresult cuGetErrorString(CUresult, const char** text) { return give(text, "mock error"); }
CUresult cuDeviceGetCount(int* count) { return give(count, kDevices); }
CUresult cuDeviceGet(CUdevice* device, int index) { return give(device, index); }

CUresult cuDeviceGetName(char* name, int length, CUdevice device) {
  const char* names[kDevices] = {"Mock H100", "Mock H100", "Mock RTX 4090", "Mock T4"};
  std::strncpy(name, names[device], length);
  return CUDA_SUCCESS;
}

CUresult cuDeviceGetAttribute(int* value, CUdevice_attribute attribute, CUdevice device) {
  const int capability = kCapabilities[device];
  const int shared_kib = capability == 90 ? 228 : 100;
  switch (attribute) {
    case CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR:
      return give(value, capability / 10);
    case CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR:
      return give(value, capability % 10);
    case CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT:
      return give(value, 114);
    case CU_DEVICE_ATTRIBUTE_MPS_ENABLED:
      return give(value, 0);
    case CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN:
      return give(value, (shared_kib - 1) * 1024);
    case CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_MULTIPROCESSOR:
      return give(value, shared_kib * 1024);
    default:
      return CUDA_ERROR_INVALID_VALUE;
  }
}

CUresult cuDevicePrimaryCtxRetain(CUcontext* context, CUdevice device) {
  const std::lock_guard lock(mock::state().mutex);
  ++mock::state().retains;
  return give(context, &primary_contexts[device]);
}
CUresult cuCtxGetCurrent(CUcontext* context) { return give(context, current); }
CUresult cuCtxSetCurrent(CUcontext context) { return give(&current, context); }
CUresult cuCtxGetDevice(CUdevice* device) {
  return current != nullptr ? give(device, current->device) : need_context();
}
CUresult cuCtxGetId(CUcontext context, unsigned long long* id) {
  return give(id, reinterpret_cast<uintptr_t>(context));
}

CUresult cuStreamGetCtx_v2(CUstream stream, CUcontext* primary, CUgreenCtx* green) {
  const CUcontext context = context_of(stream);
  if (context == nullptr) return need_context();
  *primary = context->green_sms > 0 ? &primary_contexts[context->device] : context;
  return give(green, context->green_sms > 0 ? reinterpret_cast<CUgreenCtx>(context) : nullptr);
}
CUresult cuCtxFromGreenCtx(CUcontext* context, CUgreenCtx green) {
  return give(context, reinterpret_cast<CUcontext>(green));
}
CUresult cuGreenCtxGetDevResource(CUgreenCtx green, CUdevResource* resource, CUdevResourceType) {
  return give(&resource->sm.smCount, reinterpret_cast<CUcontext>(green)->green_sms);
}
CUresult cuOccupancyMaxPotentialClusterSize(int* blocks, CUfunction, const CUlaunchConfig* config) {
  const CUcontext context = context_of(config->hStream);
  return context != nullptr ? give(blocks, context->cluster_blocks) : need_context();
}

CUresult cuLibraryLoadData(CUlibrary* library, const void* code, CUjit_option*, void**, unsigned,
                           CUlibraryOption*, void**, unsigned) {
  const std::lock_guard lock(mock::state().mutex);
  if (breaks_capture()) return CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED;
  if (mock::state().fail_loads) return CUDA_ERROR_OUT_OF_MEMORY;
  return give(library, &libraries.emplace_back(CUlib_st{{static_cast<const char*>(code)}}));
}
CUresult cuLibraryUnload(CUlibrary) { return CUDA_SUCCESS; }
CUresult cuLibraryGetKernel(CUkernel* kernel, CUlibrary library, const char* name) {
  const std::string& code = library->kernel.name;
  const bool found = code == name || code.find(std::string(".entry ") + name) != std::string::npos;
  return found ? give(kernel, &library->kernel) : CUDA_ERROR_NOT_FOUND;
}
CUresult cuKernelGetFunction(CUfunction* function, CUkernel kernel) {
  const std::lock_guard lock(mock::state().mutex);
  if (breaks_capture()) return CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED;
  if (current == nullptr) return need_context();
  return give(function, &functions.emplace_back(CUfunc_st{kernel, current}));
}
CUresult cuKernelSetAttribute(CUfunction_attribute attribute, int value, CUkernel kernel,
                              CUdevice device) {
  const std::lock_guard lock(mock::state().mutex);
  if (attribute != CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES) return CUDA_SUCCESS;
  return give(&kernel->shared_limit[device], value);
}

CUresult cuLaunchKernelEx(const CUlaunchConfig* config, CUfunction function, void** params,
                          void**) {
  if (current == nullptr) return need_context();
  mock::State& state = mock::state();
  const std::lock_guard lock(state.mutex);
  if (function->context != current) return CUDA_ERROR_INVALID_HANDLE;
  const CUkern_st* kernel = function->kernel;
  if (static_cast<int>(config->sharedMemBytes) > kernel->shared_limit[current->device]) {
    return CUDA_ERROR_INVALID_VALUE;
  }
  mock::Launch launch{kernel->name,
                      current,
                      config->hStream,
                      config->gridDimX,
                      config->blockDimX,
                      config->sharedMemBytes,
                      1,
                      false,
                      *static_cast<int*>(params[0])};
  for (unsigned i = 0; i < config->numAttrs; ++i) {
    const CUlaunchAttribute& attribute = config->attrs[i];
    if (kCapabilities[current->device] < 90) return CUDA_ERROR_NOT_SUPPORTED;
    if (attribute.id == CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION) {
      const auto& sides = attribute.value.clusterDim;
      launch.cluster_blocks = sides.x * sides.y * sides.z;
    }
    if (attribute.id == CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION) {
      launch.dependent = attribute.value.programmaticStreamSerializationAllowed != 0;
    }
  }
  if (static_cast<int>(launch.cluster_blocks) > context_of(config->hStream)->cluster_blocks) {
    return CUDA_ERROR_INVALID_CLUSTER_SIZE;
  }
  clock_microseconds += state.microseconds ? state.microseconds(launch) : 1;
  if (state.see_params) state.see_params(launch, params[0]);
  state.launches.push_back(launch);
  return CUDA_SUCCESS;
}

CUresult cuTensorMapEncodeTiled(CUtensorMap* map, CUtensorMapDataType, cuuint32_t rank, void* data,
                                const cuuint64_t* sizes, const cuuint64_t* strides,
                                const cuuint32_t* box, const cuuint32_t*, CUtensorMapInterleave,
                                CUtensorMapSwizzle swizzle, CUtensorMapL2promotion promotion,
                                CUtensorMapFloatOOBfill) {
  if (current == nullptr) return need_context();
  if (rank != 3 || reinterpret_cast<uintptr_t>(map) % 64 != 0 ||
      (reinterpret_cast<uintptr_t>(data) | strides[0] | strides[1]) % 16 != 0) {
    return CUDA_ERROR_INVALID_VALUE;
  }
  const std::lock_guard lock(mock::state().mutex);
  mock::state().tensor_map = {sizes[0], sizes[1], sizes[2], strides[0], strides[1],
                              box[0],   box[1],   box[2],   swizzle,    promotion};
  return give(map, CUtensorMap{{reinterpret_cast<uintptr_t>(data)}});
}

CUresult cuStreamIsCapturing(CUstream, CUstreamCaptureStatus* status) {
  return give(status, mock::state().capturing ? CU_STREAM_CAPTURE_STATUS_ACTIVE
                                              : CU_STREAM_CAPTURE_STATUS_NONE);
}
CUresult cuThreadExchangeStreamCaptureMode(CUstreamCaptureMode* mode) {
  std::swap(*mode, capture_mode);
  return CUDA_SUCCESS;
}
CUresult cuStreamSynchronize(CUstream) {
  return mock::state().capturing ? CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED : need_context();
}

// Device memory is never touched, so it needs only addresses.
CUresult cuMemAlloc_v2(CUdeviceptr* address, size_t) {
  const std::lock_guard lock(mock::state().mutex);
  return give(address, CUdeviceptr{1} << 44 | CUdeviceptr(++mock::state().live_allocations) << 32);
}
CUresult cuMemFree_v2(CUdeviceptr) {
  const std::lock_guard lock(mock::state().mutex);
  --mock::state().live_allocations;
  return CUDA_SUCCESS;
}
CUresult cuMemsetD8Async(CUdeviceptr, unsigned char, size_t, CUstream) { return need_context(); }
CUresult cuMemcpyAsync(CUdeviceptr, CUdeviceptr, size_t, CUstream) { return need_context(); }

CUresult cuEventCreate(CUevent* event, unsigned) {
  return current != nullptr ? give(event, new CUevent_st) : need_context();
}
CUresult cuEventDestroy_v2(CUevent event) {
  delete event;
  return CUDA_SUCCESS;
}
CUresult cuEventRecord(CUevent event, CUstream) {
  const std::lock_guard lock(mock::state().mutex);
  return give(&event->microseconds, clock_microseconds);
}
extern "C" CUresult cuEventElapsedTime(float* milliseconds, CUevent start, CUevent end) {
  return give(milliseconds, static_cast<float>((end->microseconds - start->microseconds) / 1000));
}
