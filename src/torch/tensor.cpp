#include "torch/tensor.h"

#include <dlfcn.h>
#include <torch/csrc/inductor/aoti_torch/generated/c_shim_aten.h>

#include <array>
#include <map>

namespace narrowmm::pytorch {
namespace {

constexpr uintptr_t kMetaAddress = 1 << 20;
constexpr size_t kMostDims = 64;

// The ops link only to libtorch_cpu, so that one binary loads with any build of PyTorch.
template <class... Arguments>
auto cuda_shim(const char* name) {
  void* library = dlopen("libtorch_cuda.so", RTLD_LAZY | RTLD_NOLOAD);
  void* symbol = library == nullptr ? nullptr : dlsym(library, name);
  if (symbol == nullptr) throw std::runtime_error("narrowmm needs a CUDA build of PyTorch");
  return reinterpret_cast<AOTITorchError (*)(Arguments...)>(symbol);
}

// `op` is aten::maximum or aten::minimum. The dispatcher takes over its arguments.
Tensor bounded(const char* op, const Tensor& values, int32_t bound) {
  Tensor bounds = Tensor::empty({}, values.dtype, values.device);
  AtenTensorHandle again = nullptr;
  check_torch(aoti_torch_aten_fill__Scalar(bounds.handle(), bound) |
                  aoti_torch_new_tensor_handle(values.handle(), &again),
              "narrowing integers");
  std::array stack{boxing::from(again), boxing::from(bounds.release())};
  check_torch(torch_call_dispatcher(op, "", stack.data(), TORCH_ABI_VERSION), "narrowing integers");
  return Tensor(boxing::to<AtenTensorHandle>(stack[0]));
}

}  // namespace

void throw_out_of_memory(Device device, int64_t bytes) {
  const std::string message =
      fmt::format("narrowmm: out of memory on {}, allocating {} bytes", device.name(), bytes);
  if (device.is_cuda()) throw OutOfGpuMemory(message);
  throw std::runtime_error(message);
}

void check_torch(AOTITorchError error, const char* doing) {
  if (error != AOTI_TORCH_SUCCESS) {
    throw std::runtime_error(std::string("narrowmm: PyTorch failed while ") + doing);
  }
}

std::string Device::name() const {
  if (is_cpu()) return "cpu";
  if (is_meta()) return "meta";
  return is_cuda() ? "cuda:" + std::to_string(index) : "another device";
}

Tensor::Tensor(AtenTensorHandle handle, bool written, Ownership ownership)
    : handle_(handle),
      owned_(ownership == Ownership::kOwned ? handle : nullptr, aoti_torch_delete_tensor_object) {
  constexpr const char* kDoing = "reading a tensor, which must be dense and have storage";
  int64_t count = 0;
  int64_t* size_values = nullptr;
  int64_t* stride_values = nullptr;
  check_torch(aoti_torch_get_dim(handle, &count) | aoti_torch_get_sizes(handle, &size_values) |
                  aoti_torch_get_strides(handle, &stride_values) |
                  aoti_torch_get_dtype(handle, &dtype) |
                  aoti_torch_get_device_type(handle, &device.type) |
                  aoti_torch_get_device_index(handle, &device.index),
              kDoing);
  sizes = {size_values, static_cast<size_t>(count)};
  strides = {stride_values, static_cast<size_t>(count)};
  if (device.is_meta()) {
    int64_t offset = 0;
    check_torch(aoti_torch_get_storage_offset(handle, &offset), kDoing);
    // NOLINTNEXTLINE(performance-no-int-to-ptr)
    data = reinterpret_cast<void*>(kMetaAddress + offset * item_bytes());
  } else if (written) {
    check_torch(torch_get_mutable_data_ptr(handle, &data), kDoing);
  } else {
    const void* address = nullptr;
    check_torch(torch_get_const_data_ptr(handle, &address), kDoing);
    data = const_cast<void*>(address);
  }
}

Tensor Tensor::empty(std::span<const int64_t> sizes, int32_t dtype, Device device) {
  std::array<int64_t, kMostDims> strides{};
  if (sizes.size() > kMostDims) throw std::invalid_argument("narrowmm: over 64 dimensions");
  int64_t items = 1;
  for (size_t dim = sizes.size(); dim-- > 0;) {
    strides[dim] = items;
    items *= sizes[dim] == 0 ? 1 : sizes[dim];
  }
  AtenTensorHandle handle = nullptr;
  if (aoti_torch_empty_strided(std::ssize(sizes), sizes.data(), strides.data(), dtype, device.type,
                               device.index, &handle) != AOTI_TORCH_SUCCESS) {
    throw_out_of_memory(device, items * static_cast<int64_t>(aoti_torch_dtype_element_size(dtype)));
  }
  return Tensor(handle, true);
}

Tensor Tensor::contiguous_copy(int32_t new_dtype) const {
  Tensor copy = empty(sizes, new_dtype, device);
  std::optional<Tensor> clamped;
  if (dtype == aoti_torch_dtype_int64() && new_dtype != dtype) {
    clamped = bounded("aten::minimum", bounded("aten::maximum", *this, INT32_MIN), INT32_MAX);
  }
  check_torch(aoti_torch_copy_(copy.handle(), clamped ? clamped->handle() : handle(), 0),
              "copying a tensor");
  return copy;
}

int64_t Tensor::spanned_bytes() const {
  int64_t last_item = 0;
  for (int dim = 0; dim < dims(); ++dim) {
    if (sizes[dim] == 0) return 0;
    last_item += (sizes[dim] - 1) * strides[dim];
  }
  return (last_item + 1) * item_bytes();
}

std::optional<Folded> Tensor::fold(int begin, int end) const {
  if (end <= begin) return Folded{};
  Folded folded{1, strides[end - 1]};
  bool regular = true;
  for (int dim = end; dim-- > begin;) {
    if (sizes[dim] == 1) continue;
    if (folded.size == 1) folded.stride = strides[dim];
    regular &= strides[dim] == folded.stride * folded.size;
    folded.size *= sizes[dim];
  }
  return regular || numel() == 0 ? std::optional(folded) : std::nullopt;
}

bool Tensor::is_contiguous() const {
  const std::optional<Folded> all = fold(0, dims());
  return all && (all->size <= 1 || all->stride == 1);
}

CudaMemory allocate_on_cuda(Device device, int64_t bytes) {
  static const auto create_guard = cuda_shim<int32_t, void**>("aoti_torch_create_cuda_guard");
  static const auto delete_guard = cuda_shim<void*>("aoti_torch_delete_cuda_guard");
  static const auto allocate =
      cuda_shim<uint64_t, void**>("aoti_torch_cuda_caching_allocator_raw_alloc");
  static const auto release = cuda_shim<void*>("aoti_torch_cuda_caching_allocator_raw_delete");
  if (bytes == 0) return {nullptr, release};
  // The allocator serves the current device.
  void* guard = nullptr;
  check_torch(create_guard(device.index, &guard), "choosing the device");
  void* data = nullptr;
  const AOTITorchError error = allocate(bytes, &data);
  delete_guard(guard);
  if (error != AOTI_TORCH_SUCCESS) throw_out_of_memory(device, bytes);
  return {data, release};
}

std::string dtype_name(int32_t dtype) {
  const std::map<int32_t, const char*> names = {
      {aoti_torch_dtype_float64(), "torch.float64"},
      {aoti_torch_dtype_float32(), "torch.float32"},
      {aoti_torch_dtype_bfloat16(), "torch.bfloat16"},
      {aoti_torch_dtype_float16(), "torch.float16"},
      {aoti_torch_dtype_float8_e4m3fn(), "torch.float8_e4m3fn"},
      {aoti_torch_dtype_float8_e5m2(), "torch.float8_e5m2"},
      {aoti_torch_dtype_int64(), "torch.int64"},
      {aoti_torch_dtype_int32(), "torch.int32"},
      {aoti_torch_dtype_int16(), "torch.int16"},
      {aoti_torch_dtype_int8(), "torch.int8"},
      {aoti_torch_dtype_uint8(), "torch.uint8"},
      {aoti_torch_dtype_bool(), "torch.bool"},
  };
  return names.contains(dtype) ? names.at(dtype) : "another type";
}

std::optional<Format> float_format(int32_t dtype) {
  if (dtype == aoti_torch_dtype_bfloat16()) return Format::kBf16;
  if (dtype == aoti_torch_dtype_float32()) return Format::kFp32;
  if (dtype == aoti_torch_dtype_float16()) return Format::kFp16;
  return std::nullopt;
}

int32_t float_dtype(Format format) {
  if (format == Format::kFp32) return aoti_torch_dtype_float32();
  return format == Format::kFp16 ? aoti_torch_dtype_float16() : aoti_torch_dtype_bfloat16();
}

Device device_of(std::span<const Tensor> tensors) {
  Device found = meta_device();
  for (const Tensor& tensor : tensors) {
    if (!tensor.device.is_meta()) found = tensor.device;
    if (found.is_cuda()) break;  // a tensor on the CPU beside it is the one to blame
  }
  return found;
}

Context context_of(Device device) {
  if (device.is_cpu()) {
    // Asking makes PyTorch apply set_num_threads() to this thread, whose OpenMP count is its own.
    uint32_t threads = 0;
    check_torch(torch_get_num_threads(&threads), "asking for the number of threads");
    return {};
  }
  if (device.is_meta()) return {.backend = Backend::kCuda, .device = kOfflineDevice};
  if (!device.is_cuda()) {
    throw std::invalid_argument(
        "narrowmm: the tensors are on another device, expected cpu or cuda");
  }
  static const auto get_stream = cuda_shim<int32_t, void**>("aoti_torch_get_current_cuda_stream");
  void* stream = nullptr;
  check_torch(get_stream(device.index, &stream), "asking for the current stream");
  return {.backend = Backend::kCuda, .device = device.index, .stream = stream};
}

}  // namespace narrowmm::pytorch
