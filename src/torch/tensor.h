// PyTorch tensors, through the stable C ABI alone.
#pragma once

#include <torch/csrc/stable/stableivalue_conversions.h>

#include <cstdint>
#include <memory>
#include <numeric>
#include <optional>
#include <span>
#include <stdexcept>
#include <string>

#include "core/error.h"
#include "narrowmm/context.h"
#include "narrowmm/matrix.h"

namespace narrowmm::pytorch {

namespace boxing = torch::stable::detail;  // to() and from(), for the stack of an op

// Throws std::runtime_error if a call into PyTorch failed.
void check_torch(AOTITorchError error, const char* doing);

struct OutOfGpuMemory : std::runtime_error {
  using runtime_error::runtime_error;
};

struct Device {
  int32_t type = 0;
  int32_t index = 0;

  bool is_cpu() const { return type == aoti_torch_device_type_cpu(); }
  bool is_cuda() const { return type == aoti_torch_device_type_cuda(); }
  bool is_meta() const { return type == aoti_torch_device_type_meta(); }
  std::string name() const;
  bool operator==(const Device&) const = default;
};

// Several dimensions, walked as one.
struct Folded {
  int64_t size = 1;
  int64_t stride = 0;  // in items; of the innermost dimension if the size is at most 1
};

enum class Ownership : uint8_t { kOwned, kBorrowed };

// Holds a handle to a tensor, and reads its fields once.
class Tensor {
 public:
  // A meta tensor gets an address that has its offset's alignment and must not be followed.
  explicit Tensor(AtenTensorHandle handle, bool written = false,
                  Ownership ownership = Ownership::kOwned);
  // Contiguous and uninitialised, from PyTorch's allocator.
  static Tensor empty(std::span<const int64_t> sizes, int32_t dtype, Device device);

  AtenTensorHandle handle() const { return handle_; }
  AtenTensorHandle release() { return owned_.release(); }
  // An int64 that does not fit a `new_dtype` of int32 becomes the nearest that does.
  Tensor contiguous_copy(int32_t new_dtype) const;

  int dims() const { return static_cast<int>(sizes.size()); }
  int64_t numel() const { return std::reduce(sizes.begin(), sizes.end(), 1L, std::multiplies()); }
  int64_t spanned_bytes() const;
  int item_bytes() const { return static_cast<int>(aoti_torch_dtype_element_size(dtype)); }
  // Dimensions [begin, end), or nothing if no single stride walks them.
  std::optional<Folded> fold(int begin, int end) const;
  bool is_contiguous() const;
  std::string shape() const { return fmt::format("{}", sizes); }

  void* data = nullptr;
  std::span<const int64_t> sizes;
  std::span<const int64_t> strides;
  int32_t dtype = 0;
  Device device;

 private:
  AtenTensorHandle handle_;
  std::unique_ptr<AtenTensorOpaque, AOTITorchError (*)(AtenTensorHandle)> owned_;  // or null
};

using CudaMemory = std::unique_ptr<void, AOTITorchError (*)(void*)>;

// From PyTorch's allocator, for the device's current stream, without the cost of a tensor.
CudaMemory allocate_on_cuda(Device device, int64_t bytes);

std::string dtype_name(int32_t dtype);
// FP32, BF16 or FP16, or nothing for any other type.
std::optional<Format> float_format(int32_t dtype);
int32_t float_dtype(Format format);

inline Device meta_device() { return {aoti_torch_device_type_meta(), -1}; }
// That of the first tensor on a GPU, or else of one that is not on the meta device.
Device device_of(std::span<const Tensor> tensors);

// With PyTorch's current stream. The meta device plans for an H100 that need not be present.
Context context_of(Device device);

[[noreturn]] void throw_out_of_memory(Device device, int64_t bytes);

}  // namespace narrowmm::pytorch
