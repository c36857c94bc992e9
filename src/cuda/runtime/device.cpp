#include "cuda/runtime/device.h"

#include <fmt/format.h>

#include <algorithm>
#include <atomic>
#include <mutex>
#include <stdexcept>

#include "cuda/runtime/settings.h"

namespace narrowmm::cuda {
namespace {

constexpr int kOldestCapability = 80;
constexpr int kFirstFp8Capability = 89;
constexpr int kHopperCapability = 90;
constexpr int kPortableClusterBlocks = 8;
constexpr int kReservedSharedBytes = 1024;  // the system's, per block

struct KnownCard {
  int capability;
  int sms;
  int sm_shared_kib;
};

// A100, A40, L40S, B200 and RTX 5090.
constexpr KnownCard kEmulatedCards[] = {
    {80, 108, 164}, {86, 84, 100}, {89, 142, 100}, {100, 148, 228}, {120, 170, 100}};

std::string architecture_of(int capability) { return fmt::format("sm_{}", capability); }

const KnownCard& emulated_card(const std::string& architecture) {
  for (const KnownCard& known : kEmulatedCards) {
    if (architecture == architecture_of(known.capability)) return known;
  }
  throw std::invalid_argument(fmt::format(
      "NARROWMM_EMULATE is \"{}\", expected sm_80, sm_86, sm_89, sm_100 or sm_120", architecture));
}

// A real device keeps its SMs and its instruction set, and cannot gain shared memory.
void emulate(const std::string& architecture, Device& device) {
  const KnownCard& known = emulated_card(architecture);
  Card& card = device.card;
  device.architecture = device.offline() ? architecture : architecture_of(card.capability);
  card.name += " as " + architecture;
  card.capability = known.capability;
  card.hopper = false;
  card.cluster_blocks = 1;
  card.fp8_mma = card.fp8_mma && known.capability >= kFirstFp8Capability;
  card.sm_shared_bytes = std::min(card.sm_shared_bytes, known.sm_shared_kib * 1024);
  card.block_shared_bytes =
      std::min(card.block_shared_bytes, card.sm_shared_bytes - kReservedSharedBytes);
  if (device.offline()) card.sms = known.sms;
}

int attribute_of(CUdevice handle, CUdevice_attribute which) {
  int value = 0;
  check(driver().device_attribute(&value, which, handle), "reading a device attribute");
  return value;
}

Card query_card(CUdevice handle) {
  const auto attribute = [&](CUdevice_attribute which) { return attribute_of(handle, which); };
  char name[256] = {};
  check(driver().device_name(name, sizeof(name) - 1, handle), "reading the device's name");
  const int capability = attribute(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR) * 10 +
                         attribute(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR);
  if (capability < kOldestCapability) {
    throw std::runtime_error(
        fmt::format("{} has compute capability {}.{}; narrowmm needs 8.0 (Ampere) or later. "
                    "The CPU backend runs anywhere.",
                    name, capability / 10, capability % 10));
  }
  return {.name = name,
          .capability = capability,
          .hopper = capability == kHopperCapability,
          .fp8_mma = capability >= kFirstFp8Capability,
          .sms = attribute(CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT),
          .cluster_blocks = capability == kHopperCapability ? kPortableClusterBlocks : 1,
          .block_shared_bytes = attribute(CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN),
          .sm_shared_bytes = attribute(CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_MULTIPROCESSOR)};
}

[[noreturn]] void refuse_index(int index) {
  throw std::invalid_argument(
      fmt::format("context.device is {}, but there are {} CUDA devices", index, device_count()));
}

Device query_device(int index) {
  Device device{.index = index, .card = {.name = "offline H100"}};
  if (!device.offline()) {
    if (index >= device_count()) refuse_index(index);
    check(driver().device(&device.handle, index), "finding the device");
    device.card = query_card(device.handle);
    device.under_mps = attribute_of(device.handle, CU_DEVICE_ATTRIBUTE_MPS_ENABLED) != 0 ||
                       !environment("CUDA_MPS_ACTIVE_THREAD_PERCENTAGE").empty();
  }
  device.architecture = device.card.hopper ? "sm_90a" : architecture_of(device.card.capability);
  if (!settings().emulate.empty()) emulate(settings().emulate, device);
  return device;
}

// Retained once, and kept for the life of the process.
CUcontext primary_context(const Device& device) {
  static std::mutex mutex;
  static CUcontext contexts[kMaxDevices] = {};
  const std::lock_guard lock(mutex);
  CUcontext& context = contexts[device.index];
  if (context == nullptr) {
    check(driver().retain_primary_context(&context, device.handle), "creating a CUDA context");
  }
  return context;
}

}  // namespace

int device_count() {
  int count = 0;
  check(driver().device_count(&count), "counting devices");
  return std::min(count, kMaxDevices);
}

const Device& device_at(int index) {
  static std::mutex mutex;
  static std::atomic<const Device*> devices[kMaxDevices + 1];
  if (index < kOfflineDevice || index >= kMaxDevices) refuse_index(index);
  std::atomic<const Device*>& slot = devices[index - kOfflineDevice];
  if (slot.load() == nullptr) {
    const std::lock_guard lock(mutex);
    if (slot.load() == nullptr) slot = new Device(query_device(index));
  }
  return *slot.load();
}

uint64_t id_of(CUcontext context) {
  unsigned long long id = 0;  // NOLINT(google-runtime-int)
  check(driver().context_id(context, &id), "identifying the context");
  return id;
}

ContextGuard::ContextGuard(int device_index) {
  const Device& device = device_at(device_index);
  if (device.offline()) {
    throw std::invalid_argument(
        "context.device is kOfflineDevice, which can plan and compile but not run");
  }
  const Driver& api = driver();
  check(api.current_context(&current_), "finding the current context");
  if (current_ != nullptr) {
    CUdevice current_device = 0;
    check(api.context_device(&current_device), "finding the current device");
    if (current_device == device.handle) return;
  }
  displaced_ = current_;
  current_ = primary_context(device);
  check(api.set_context(current_), "setting the context");
}

ContextGuard::~ContextGuard() {
  if (displaced_ != nullptr) driver().set_context(displaced_);
}

}  // namespace narrowmm::cuda
