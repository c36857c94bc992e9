#include "cuda/runtime/plan.h"

#include <fmt/format.h>

#include <algorithm>
#include <cstring>
#include <stdexcept>

#include "cuda/runtime/kernel.h"
#include "cuda/runtime/recording.h"
#include "cuda/runtime/settings.h"

namespace narrowmm::cuda {
namespace {

constexpr int64_t kScratchAlignment = 256;
constexpr uintptr_t kUnrealAddress = uintptr_t{1} << 40;
constexpr int kMostThreads = 1024;
constexpr int kMostClusterBlocks = 8;
constexpr size_t kUsualLaunches = 8;
constexpr size_t kParamsAlignment = alignof(std::max_align_t);

template <class T>
T align_scratch(T bytes) {
  return (bytes + kScratchAlignment - 1) / kScratchAlignment * kScratchAlignment;
}

std::string describe(const KernelName& kernel, const LaunchShape& shape) {
  return fmt::format("{} with {} blocks of {} threads in clusters of {} and {} shared bytes",
                     kernel.expression, shape.blocks, shape.threads, shape.cluster_blocks,
                     shape.shared_bytes);
}

bool is_launchable(const LaunchShape& shape, const Card& card) {
  return shape.blocks > 0 && shape.blocks <= INT32_MAX && shape.threads > 0 &&
         shape.threads <= kMostThreads && shape.shared_bytes >= 0 &&
         shape.shared_bytes <= card.block_shared_bytes && shape.cluster_blocks > 0 &&
         shape.cluster_blocks <= (card.hopper ? kMostClusterBlocks : 1) &&
         shape.blocks % shape.cluster_blocks == 0;
}

void launch_kernel(Kernel& kernel, const LaunchShape& shape, const void* params, uint64_t context,
                   void* stream, bool dependent) {
  CUlaunchAttribute attributes[2] = {};
  unsigned count = 0;
  if (dependent) {
    attributes[count].id = CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION;
    attributes[count++].value.programmaticStreamSerializationAllowed = 1;
  }
  if (shape.cluster_blocks > 1) {
    attributes[count].id = CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION;
    attributes[count++].value.clusterDim = {static_cast<unsigned>(shape.cluster_blocks), 1, 1};
  }
  const CUlaunchConfig config{.gridDimX = static_cast<unsigned>(shape.blocks),
                              .gridDimY = 1,
                              .gridDimZ = 1,
                              .blockDimX = static_cast<unsigned>(shape.threads),
                              .blockDimY = 1,
                              .blockDimZ = 1,
                              .sharedMemBytes = static_cast<unsigned>(shape.shared_bytes),
                              .hStream = static_cast<CUstream>(stream),
                              .attrs = count > 0 ? attributes : nullptr,
                              .numAttrs = count};
  void* arguments[] = {const_cast<void*>(params)};
  if (settings().log) print_line("launch " + describe(kernel.name(), shape));
  const CUresult result =
      driver().launch(&config, kernel.function(context, shape.shared_bytes), arguments, nullptr);
  if (result != CUDA_SUCCESS) {
    throw_driver_error(result, "launching " + describe(kernel.name(), shape));
  }
}

}  // namespace

Plan::Plan(const Context& context) : context_(context), card_(&card_of(context)), dry_(true) {}

Plan::Plan(const Context& context, Workspace workspace)
    : context_(context), card_(&card_of(context)), workspace_(workspace), dry_(false) {
  if (workspace_.data == nullptr) workspace_.bytes = 0;
}

int Plan::sms() const {
  return context_.max_sms > 0 ? std::min(context_.max_sms, card_->sms) : card_->sms;
}

int64_t Plan::scratch_bytes() const {
  return reserved_bytes_ == 0 ? 0 : reserved_bytes_ + kScratchAlignment - 1;
}

bool Plan::has_real_scratch() const { return !dry_ && scratch_bytes() <= workspace_.bytes; }

void* Plan::reserve(int64_t bytes) {
  if (bytes < 0 || bytes > (INT64_MAX >> 8)) {
    throw std::invalid_argument("the problem is too large: its scratch size overflows");
  }
  const int64_t offset = reserved_bytes_;
  reserved_bytes_ += align_scratch(bytes);
  // A workspace that is too small is reported by run(), which knows the full need.
  const bool is_real = has_real_scratch() && workspace_.data != nullptr;
  const uintptr_t base =
      is_real ? align_scratch(reinterpret_cast<uintptr_t>(workspace_.data)) : kUnrealAddress;
  return reinterpret_cast<void*>(base + offset);
}

void Plan::add_bytes(const KernelName& kernel, const LaunchShape& shape, const void* params,
                     size_t bytes) {
  if (shape.blocks == 0) return;
  if (!is_launchable(shape, *card_)) {
    throw std::invalid_argument(card_->name + " cannot launch " + describe(kernel, shape));
  }
  const size_t room = (bytes + kParamsAlignment - 1) / kParamsAlignment * kParamsAlignment;
  size_t at = inline_bytes_;
  if (at + room <= kInlineParamsBytes) {
    std::memcpy(&inline_params_[at], params, bytes);
    inline_bytes_ += room;
  } else {
    at = kInlineParamsBytes + further_params_.size();
    further_params_.resize(further_params_.size() + room);
    std::memcpy(&further_params_[at - kInlineParamsBytes], params, bytes);
  }
  launches_.reserve(kUsualLaunches);
  launches_.push_back({&Kernel::find(device_at(context_.device), kernel, bytes), shape, at});
}

const std::byte* Plan::params_of(const Launch& launch) const {
  const size_t at = launch.params_at;
  return at < kInlineParamsBytes ? &inline_params_[at] : &further_params_[at - kInlineParamsBytes];
}

void Plan::prepare(const std::vector<Plan>& plans) {
  std::vector<Kernel*> kernels;
  for (const Plan& plan : plans) {
    for (const Launch& launch : plan.launches_) kernels.push_back(launch.kernel);
  }
  Kernel::compile_all(std::move(kernels));
  for (const Plan& plan : plans) {
    for (const Launch& launch : plan.launches_) launch.kernel->check_fit(launch.shape);
    if (plan.context_.device == kOfflineDevice) continue;
    const ContextGuard guard(plan.context_.device);
    for (const Launch& launch : plan.launches_) {
      launch.kernel->function(guard.id(), launch.shape.shared_bytes);
    }
  }
}

void Plan::run() const {
  if (dry_) throw std::logic_error("a dry plan cannot be run");
  if (!has_real_scratch()) {
    throw std::invalid_argument(fmt::format("workspace has {} bytes, expected at least {}",
                                            workspace_.bytes, scratch_bytes()));
  }
  const ContextGuard guard(context_.device);
  const auto is_compiled = [](const Launch& launch) { return launch.kernel->is_compiled(); };
  if (!std::all_of(launches_.begin(), launches_.end(), is_compiled)) prepare({*this});
  const bool dependent = context_.dependent_launch && card_->hopper;
  const uint64_t context = guard.id();
  for (const Launch& launch : launches_) {
    launch_kernel(*launch.kernel, launch.shape, params_of(launch), context, context_.stream,
                  dependent);
  }
  if (Recording* recording = Recording::current()) recording->add([*this] { run(); });
}

}  // namespace narrowmm::cuda
