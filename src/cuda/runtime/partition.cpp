// The part of a device that a stream may use.
#include <fmt/format.h>

#include <algorithm>
#include <map>
#include <mutex>

#include "cuda/runtime/device.h"

namespace narrowmm::cuda {
namespace {

// The driver tells the largest cluster only for a kernel.
constexpr char kIdleKernel[] = R"(.version 7.8
.target sm_90
.address_size 64
.visible .entry idle() { ret; }
)";

// Null if the stream has none. A default stream has the thread's, and the thread may have no
// context at all, which the driver reports as an error.
CUgreenCtx green_context_of(CUstream stream) {
  CUcontext primary = nullptr;
  CUgreenCtx green = nullptr;
  return driver().stream_contexts(stream, &primary, &green) == CUDA_SUCCESS ? green : nullptr;
}

// Of blocks that each take a whole SM.
int largest_cluster(const Device& device, CUstream stream) {
  const Driver& api = driver();
  const Card& card = device.card;
  CUlibrary library = nullptr;
  check(api.load_library(&library, kIdleKernel, nullptr, nullptr, 0, nullptr, nullptr, 0),
        "loading an idle kernel");  // never unloaded, which would wait for the device
  CUkernel kernel = nullptr;
  check(api.library_kernel(&kernel, library, "idle"), "finding the idle kernel");
  check(api.set_kernel_attribute(CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES,
                                 card.block_shared_bytes, kernel, device.handle),
        "raising a kernel's shared memory");
  const CUlaunchConfig config{.gridDimX = static_cast<unsigned>(card.cluster_blocks),
                              .gridDimY = 1,
                              .gridDimZ = 1,
                              .blockDimX = 32,
                              .blockDimY = 1,
                              .blockDimZ = 1,
                              .sharedMemBytes = static_cast<unsigned>(card.block_shared_bytes),
                              .hStream = stream};
  int blocks = 0;
  // Given a CUkernel, the driver answers for the stream's context.
  check(api.largest_cluster(&blocks, reinterpret_cast<CUfunction>(kernel), &config),
        "asking for the largest cluster");
  return blocks;
}

// Its caller holds a lock.
const Card& query_part(const Device& device, CUstream stream, CUgreenCtx green) {
  const RelaxedCapture relaxed;
  Card card = device.card;
  if (green != nullptr) {
    CUdevResource resource{};
    check(driver().green_resource(green, &resource, CU_DEV_RESOURCE_TYPE_SM),
          "counting a green context's SMs");
    card.sms = std::min(card.sms, static_cast<int>(resource.sm.smCount));
  }
  if (card.cluster_blocks > 1) {
    card.cluster_blocks =
        std::clamp(largest_cluster(device, stream), 1, std::min(card.cluster_blocks, card.sms));
  }
  if (card.sms == device.card.sms && card.cluster_blocks == device.card.cluster_blocks) {
    return device.card;
  }
  // Tuned configs are kept by name, and the whole card's may not even launch here.
  card.name += fmt::format(" ({} SMs, clusters of {})", card.sms, card.cluster_blocks);
  static auto* const parts = new std::map<std::pair<int, std::string>, Card>;
  return parts->try_emplace({device.index, card.name}, card).first->second;
}

const Card& card_of_part(const Device& device, CUstream stream) {
  static std::mutex mutex;
  static auto* const by_context = new std::map<uint64_t, const Card*>;
  const ContextGuard guard(device.index);  // which sets aside a green context on another device
  CUcontext context = guard.current();
  CUgreenCtx green = green_context_of(stream);
  if (green != nullptr)
    check(driver().context_of_green(&context, green), "reading a green context");
  const std::lock_guard lock(mutex);
  const Card*& card = (*by_context)[id_of(context)];
  if (card == nullptr) card = &query_part(device, stream, green);
  return *card;
}

}  // namespace

const Card& card_of(const Context& context) {
  const Device& device = device_at(context.device);
  auto* const stream = static_cast<CUstream>(context.stream);
  const bool is_whole =
      device.offline() || (!device.under_mps && green_context_of(stream) == nullptr);
  return is_whole ? device.card : card_of_part(device, stream);
}

}  // namespace narrowmm::cuda
