// A call's launches and scratch, as a value that holds no memory. The one plan serves to run a
// call, to size its workspace, to compile ahead and to repeat the call on other addresses.
#pragma once

#include <cstdint>
#include <functional>
#include <span>
#include <string>
#include <vector>

#include "cuda/runtime/address_fields.h"
#include "cuda/runtime/binding.h"
#include "cuda/runtime/tensor_map.h"
#include "narrowmm/context.h"

namespace narrowmm::cuda {

class Kernel;

// What planning needs to know of the device.
struct Card {
  std::string name;
  int capability = 90;     // major * 10 + minor
  bool hopper = true;      // wgmma, TMA, clusters; false on other cards and when forced off
  bool fp8_mma = true;     // sm_89 and later
  int sms = 132;           // in the stream's context; Plan::sms() applies Context::max_sms
  int cluster_blocks = 8;  // the largest cluster that is sure to launch; 1 without `hopper`
  int block_shared_bytes = 227 * 1024;
  int sm_shared_bytes = 228 * 1024;

  // sm_100 has FP8 only in tcgen05. Its mma.sync converts to 16 bits, which we do better ourselves.
  bool kernels_use_fp8() const { return fp8_mma && capability / 10 != 10; }
};

// Of the part of the device that the stream may use: a green context or an MPS client has less than
// all. Lives as long as the process, and equal parts have one address. Throws if there is no driver
// or device, or the card is too old.
const Card& card_of(const Context& context);

// A __global__ function: an embedded header, and a C++ expression that names the instantiation.
// Device code is compiled as C++20 with unannotated functions on the device, NARROWMM_HOPPER as
// Card::hopper, and of the standard headers only <cstdint>.
struct KernelName {
  const char* header;      // "cuda/kernels/gemm/gemm.cuh"
  std::string expression;  // "narrowmm::gemm_kernel<...>"
  // Kernel::find()'s last answer, so that a name which is kept is looked up once. Threads do not
  // share a name, and its expression does not change.
  mutable Kernel* found = nullptr;
};

struct LaunchShape {
  int64_t blocks = 1;
  int threads = 128;
  int shared_bytes = 0;
  int cluster_blocks = 1;
};

// A place in a kernel's parameters that takes `copies` of a descriptor, one after another.
struct MapField {
  size_t offset;
  TensorMap map;
  int copies = 1;
};

class Plan {
 public:
  explicit Plan(const Context& context);

  const Context& context() const { return context_; }
  const Card& card() const { return *card_; }
  int sms() const;

  // A slot for uninitialised, 256-byte aligned memory.
  template <class T>
  T* scratch(int64_t count) {
    return static_cast<T*>(reserve(count * static_cast<int64_t>(sizeof(T))));
  }
  // With the slack to align any base; 0 if nothing was reserved.
  int64_t scratch_bytes() const;

  // The kernel takes `params`, by value, as its only argument. It is launched with dependent launch
  // where the context and card allow, so it must call wait_for_predecessor(). No blocks, no launch.
  template <class Params>
  void add(const KernelName& kernel, const LaunchShape& shape, const Params& params,
           std::span<const MapField> maps = {}) {
    add_launch(kernel, shape, std::as_bytes(std::span(&params, 1)), address_fields<Params>(), maps);
  }
  // A call of another library, after all the kernels.
  void end_with(std::function<void(const Binding&)> call) { last_call_ = std::move(call); }

  bool empty() const { return launches_.empty(); }
  // Those of the first kernel from this header; 0 if there is none.
  int64_t blocks_of(std::string_view header) const;

  // Compiles, in parallel, and loads the kernels of all `plans`.
  static void prepare(std::span<const Plan> plans);
  // Refuses a workspace that is too small.
  void check_workspace(Workspace workspace) const;
  // Prepares what is still to do, then launches in order. One thread at a time may run a plan.
  void run(const Binding& binding);
  // The same on the context's stream, if the scratch is the plan's only slot.
  void run(Workspace workspace = {});

 private:
  struct Launch {
    Kernel* kernel;
    LaunchShape shape;
    size_t params_at;
  };
  struct Address {
    size_t at;  // in params_
    uintptr_t slot;
  };
  struct Map {
    MapField field;  // with its offset in params_
    const void* encoded_for = nullptr;
  };

  void* reserve(int64_t bytes);
  void add_launch(const KernelName& kernel, const LaunchShape& shape,
                  std::span<const std::byte> params, std::span<const size_t> address_offsets,
                  std::span<const MapField> maps);
  void bind(const Binding& binding);
  void launch(const Launch& launch, uint64_t context, void* stream);

  Context context_;
  const Card* card_;
  int64_t reserved_bytes_ = 0;
  std::vector<Launch> launches_;
  std::vector<std::byte> params_;  // of all the launches
  std::vector<Address> addresses_;
  std::vector<Map> maps_;
  std::function<void(const Binding&)> last_call_;
};

}  // namespace narrowmm::cuda
