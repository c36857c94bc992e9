// A call's launches and scratch, worked out on the host before anything is launched.
// The same planning code so serves to run a call, to size its workspace and to compile ahead.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <string>
#include <vector>

#include "narrowmm/context.h"

namespace narrowmm::cuda {

// What planning needs to know of the device.
struct Card {
  std::string name;
  int capability = 90;  // major * 10 + minor
  bool hopper = true;   // wgmma, TMA, clusters; false on other cards and when forced off
  bool fp8_mma = true;  // sm_89 and later
  int sms = 132;        // on the device; Plan::sms() applies Context::max_sms
  int block_shared_bytes = 227 * 1024;
  int sm_shared_bytes = 228 * 1024;

  // sm_100 has FP8 only in tcgen05. Its mma.sync converts to 16 bits, which we do better ourselves.
  bool kernels_use_fp8() const { return fp8_mma && capability / 10 != 10; }
};

// Cached. Throws if there is no driver or device, or the card is too old.
const Card& card_of(const Context& context);

class Kernel;

// A __global__ function: an embedded header, and a C++ expression that names the instantiation.
// Device code is compiled as C++20 with unannotated functions on the device, NARROWMM_HOPPER as
// Card::hopper, and of the standard headers only <cstdint>.
struct KernelName {
  const char* header;      // "cuda/kernels/gemm.cuh"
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

struct alignas(64) TensorMap {
  std::array<uint64_t, 16> opaque;
};

// A box copy out of a 3-D array of bytes. Reads outside the array give zeros.
struct TensorMapShape {
  const void* data = nullptr;
  std::array<int64_t, 3> sizes{};          // innermost first
  std::array<int64_t, 2> strides_bytes{};  // of dimensions 1 and 2
  std::array<int, 3> box{};
  int swizzle_bytes = 128;  // 0, 32, 64 or 128
  // With 2 or 4, each 32 rows are that many runs, of which a box takes a row in turn. The map then
  // has five dimensions: bytes, run, row of the run, 32 rows, and the last of `sizes`.
  int row_runs = 1;
};

class Plan {
 public:
  // A dry plan: scratch addresses are aligned and not null but not real, and it cannot be run.
  explicit Plan(const Context& context);
  Plan(const Context& context, Workspace workspace);

  const Context& context() const { return context_; }
  const Card& card() const { return *card_; }
  int sms() const;

  // Uninitialised and 256-byte aligned.
  template <class T>
  T* scratch(int64_t count) {
    return static_cast<T*>(reserve(count * static_cast<int64_t>(sizeof(T))));
  }
  // With the slack to align any base; 0 if nothing was reserved.
  int64_t scratch_bytes() const;

  TensorMap tensor_map(const TensorMapShape& shape) const;

  // The kernel takes `params`, by value, as its only argument. It is launched with dependent launch
  // where the context and card allow, so it must call wait_for_predecessor(). No blocks, no launch.
  template <class Params>
  void add(const KernelName& kernel, const LaunchShape& shape, const Params& params) {
    add_bytes(kernel, shape, &params, sizeof(Params));
  }
  bool empty() const { return launches_.empty(); }

  // Compiles, in parallel, and loads the kernels of all `plans`.
  static void prepare(const std::vector<Plan>& plans);
  // Checks the workspace's size, prepares, then launches in order.
  void run() const;

 private:
  static constexpr size_t kInlineParamsBytes = 6144;  // enough for a layer

  struct Launch {
    Kernel* kernel;
    LaunchShape shape;
    size_t params_at;  // in inline_params_, and on in further_params_
  };

  bool has_real_scratch() const;
  void* reserve(int64_t bytes);
  void add_bytes(const KernelName& kernel, const LaunchShape& shape, const void* params,
                 size_t bytes);
  const std::byte* params_of(const Launch& launch) const;

  Context context_;
  const Card* card_;
  Workspace workspace_;
  bool dry_;
  int64_t reserved_bytes_ = 0;
  std::vector<Launch> launches_;
  size_t inline_bytes_ = 0;
  alignas(std::max_align_t) std::array<std::byte, kInlineParamsBytes> inline_params_;
  std::vector<std::byte> further_params_;
};

}  // namespace narrowmm::cuda
