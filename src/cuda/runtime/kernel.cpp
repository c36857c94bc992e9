#include "cuda/runtime/kernel.h"

#include <fmt/format.h>
#include <sched.h>

#include <algorithm>
#include <chrono>
#include <future>
#include <stdexcept>
#include <unordered_map>

#include "core/interrupt.h"
#include "cuda/runtime/disk_cache.h"
#include "cuda/runtime/files.h"
#include "cuda/runtime/settings.h"
#include "narrowmm/system.h"

namespace narrowmm::cuda {
namespace {

std::atomic<int64_t> compiled_count;
std::atomic<int64_t> disk_count;
std::atomic<int64_t> loaded_count;

// The assertion catches a parameter struct that host and device lay out differently.
std::string source_of(const KernelName& name, size_t params_bytes) {
  return fmt::format(R"(#include "{}"
template <class Function> constexpr unsigned long kParamsBytes = 0;
template <class Params> constexpr unsigned long kParamsBytes<void (*)(Params)> = sizeof(Params);
static_assert(kParamsBytes<decltype(&{})> == {}, "the host passes a different parameter");
)",
                     name.header, name.expression, params_bytes);
}

Binary obtain_binary(const CompileJob& job) {
  const auto start = std::chrono::steady_clock::now();
  const std::string key = cache_key(job);
  std::optional<Binary> binary = load_entry(settings().cache_directory, key);
  const bool was_cached = binary.has_value();
  if (!was_cached) {
    binary = compile(job);
    store_entry(settings().cache_directory, key, *binary);
  }
  ++(was_cached ? disk_count : compiled_count);
  if (settings().log) {
    const std::chrono::duration<double> time = std::chrono::steady_clock::now() - start;
    print_line(fmt::format("{} {} in {:.3f} s: {}", was_cached ? "read" : "compiled",
                           short_digest(key), time.count(), job.expression));
  }
  if (!settings().export_directory.empty()) {
    const std::string stem = settings().export_directory + "/" + short_digest(key);
    replace_file(stem + ".cubin", binary->cubin, Trust::kAnyFile);
    replace_file(stem + ".txt", job.expression + "\n" + binary->log, Trust::kAnyFile);
  }
  if (settings().strict && has_slow_code(*binary)) {
    throw std::runtime_error(fmt::format(
        "NARROWMM_STRICT: {} uses local memory, or ptxas reports a loss of performance:\n{}",
        job.expression, binary->log));
  }
  return std::move(*binary);
}

}  // namespace

size_t compiler_threads() {
  constexpr int kMostThreads = 16;
  cpu_set_t cpus;
  if (sched_getaffinity(0, sizeof(cpus), &cpus) != 0) return kMostThreads;
  return std::min(CPU_COUNT(&cpus), kMostThreads);
}

Kernel& Kernel::find(const Device& device, const KernelName& name, size_t params_bytes) {
  if (name.found != nullptr && &name.found->device_ == &device) return *name.found;
  static std::mutex mutex;
  static auto* const by_device = new std::unordered_map<std::string, Kernel>[kMaxDevices + 1];
  const std::lock_guard lock(mutex);
  auto& kernels = by_device[device.index - kOfflineDevice];
  name.found = &kernels.try_emplace(name.expression, device, name, params_bytes).first->second;
  return *name.found;
}

void Kernel::compile_all(std::vector<Kernel*> kernels) {
  std::erase_if(kernels, [](const Kernel* kernel) { return kernel->is_compiled(); });
  std::sort(kernels.begin(), kernels.end());
  kernels.erase(std::unique(kernels.begin(), kernels.end()), kernels.end());

  std::atomic<size_t> next = 0;
  const auto work = [&](void (*after_each)()) {
    try {
      for (size_t i = next++; i < kernels.size(); i = next++) {
        kernels[i]->compile_once();
        after_each();
      }
    } catch (...) {
      next = kernels.size();  // the other threads begin no further kernel
      throw;
    }
  };
  // These futures wait when destroyed, so an exception leaves no thread behind.
  std::vector<std::future<void>> helpers;
  const size_t threads = std::min(kernels.size(), compiler_threads());
  for (size_t i = 1; i < threads; ++i) {
    helpers.push_back(std::async(
        std::launch::async, work, +[] {}));
  }
  work(interrupt_check);
  for (std::future<void>& helper : helpers) helper.get();
}

void Kernel::compile_once() {
  const std::lock_guard lock(mutex_);
  if (compiled_) return;
  binary_ = obtain_binary({source_of(name_, params_bytes_), name_.expression,
                           compile_flags(device_.architecture, device_.card.hopper)});
  static_shared_bytes_ = static_shared_bytes(binary_);
  compiled_ = true;
}

void Kernel::check_fit(const LaunchShape& shape) const {
  const int bytes = static_shared_bytes_ + shape.shared_bytes;
  if (bytes > device_.card.block_shared_bytes) {
    throw std::logic_error(fmt::format("{} needs {} bytes of shared memory, but {} has {}",
                                       name_.expression, bytes, device_.card.name,
                                       device_.card.block_shared_bytes));
  }
}

void Kernel::load() {
  const Driver& api = driver();
  CUlibrary library = nullptr;
  CUkernel kernel = nullptr;
  CUresult result =
      api.load_library(&library, binary_.cubin.data(), nullptr, nullptr, 0, nullptr, nullptr, 0);
  if (result == CUDA_SUCCESS) {
    result = api.library_kernel(&kernel, library, binary_.symbol.c_str());
    // Kernels overlap on an SM only if they agree on its split between L1 and shared memory.
    if (result == CUDA_SUCCESS) {
      result = api.set_kernel_attribute(CU_FUNC_ATTRIBUTE_PREFERRED_SHARED_MEMORY_CARVEOUT,
                                        CU_SHAREDMEM_CARVEOUT_MAX_SHARED, kernel, device_.handle);
    }
    if (result != CUDA_SUCCESS) api.unload_library(library);
  }
  if (result != CUDA_SUCCESS) {
    throw_driver_error(result, fmt::format("loading {}, compiled for {} by {},", name_.expression,
                                           device_.architecture, compiler_version()));
  }
  handle_ = kernel;
  ++loaded_count;
}

CUfunction Kernel::function(uint64_t context, int shared_bytes) {
  if (shared_bytes > allowed_shared_bytes_) {
    const std::lock_guard lock(mutex_);
    const RelaxedCapture relaxed;
    if (handle_ == nullptr) load();
    if (shared_bytes > allowed_shared_bytes_) {
      check(driver().set_kernel_attribute(CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES,
                                          shared_bytes, handle_, device_.handle),
            "raising a kernel's shared memory");
      allowed_shared_bytes_ = shared_bytes;
    }
  }
  if (context == first_context_) return first_function_;
  const RelaxedCapture relaxed;
  CUfunction function = nullptr;
  check(driver().kernel_function(&function, handle_), "loading a kernel into the context");
  const std::lock_guard lock(mutex_);
  if (first_context_ == kNoContext) {
    first_function_ = function;
    first_context_ = context;
  }
  return function;
}

}  // namespace narrowmm::cuda

narrowmm::KernelCounts narrowmm::kernel_counts() {
  return {cuda::compiled_count, cuda::disk_count, cuda::loaded_count};
}
