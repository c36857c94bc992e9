// Kernel launches in order, with their parameters, and a call of another library after them.
#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <span>
#include <string>
#include <vector>

#include "cuda/runtime/binding.h"
#include "cuda/runtime/tensor_map.h"

namespace narrowmm::cuda {

class Kernel;

struct LaunchShape {
  int64_t blocks = 1;
  int threads = 128;
  int shared_bytes = 0;
  int cluster_blocks = 1;
};

std::string describe_launch(const std::string& kernel, const LaunchShape& shape);

// A place in a kernel's parameters that takes `copies` of a descriptor, one after another.
struct MapField {
  size_t offset;
  TensorMap map;
  int copies = 1;
};

struct Parameters {
  std::span<const std::byte> bytes;
  std::span<const size_t> address_fields;
  std::span<const MapField> maps;
};

class Launches {
 public:
  struct Launch {
    Kernel* kernel;
    LaunchShape shape;
    size_t params_at;
  };

  // With `dependent`, a kernel may start while the one before it drains.
  Launches(int device, bool dependent) : device_(device), dependent_(dependent) {}

  void add(Kernel& kernel, const LaunchShape& shape, const Parameters& parameters);
  void end_with(std::function<void(const Binding&)> call) { last_call_ = std::move(call); }
  const std::vector<Launch>& all() const { return launches_; }

  // The kernels must be compiled.
  void run(const Binding& binding);

 private:
  struct Address {
    size_t at;
    uintptr_t slot;
  };
  struct Map {
    MapField field;  // with its offset in params_
    const void* encoded_for = nullptr;
  };

  void bind(const Binding& binding);
  void launch(const Launch& launch, uint64_t context, void* stream);

  int device_;
  bool dependent_;
  std::vector<Launch> launches_;
  std::vector<std::byte> params_;
  std::vector<Address> addresses_;
  std::vector<Map> maps_;
  std::function<void(const Binding&)> last_call_;
};

}  // namespace narrowmm::cuda
