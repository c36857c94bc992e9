#include "cuda/runtime/plan.h"

#include <fmt/format.h>

#include <algorithm>
#include <cstring>
#include <stdexcept>

#include "cuda/runtime/kernel.h"
#include "cuda/runtime/settings.h"

namespace narrowmm::cuda {
namespace {

constexpr int64_t kScratchAlignment = Binding::kAlignment;
constexpr int kMostThreads = 1024;
// Enough for a layer.
constexpr size_t kUsualLaunches = 8;
constexpr size_t kUsualParamsBytes = 6144;

std::string describe_launch(const std::string& kernel, const LaunchShape& shape) {
  return fmt::format("{} with {} blocks of {} threads in clusters of {} and {} shared bytes",
                     kernel, shape.blocks, shape.threads, shape.cluster_blocks, shape.shared_bytes);
}

bool is_launchable(const LaunchShape& shape, const Card& card) {
  return shape.blocks > 0 && shape.blocks <= INT32_MAX && shape.threads > 0 &&
         shape.threads <= kMostThreads && shape.shared_bytes >= 0 &&
         shape.shared_bytes <= card.block_shared_bytes && shape.cluster_blocks > 0 &&
         shape.cluster_blocks <= card.cluster_blocks && shape.blocks % shape.cluster_blocks == 0;
}

}  // namespace

Plan::Plan(const Context& context) : context_(context), card_(&card_of(context)) {}

int Plan::sms() const {
  return context_.max_sms > 0 ? std::min(context_.max_sms, card_->sms) : card_->sms;
}

int64_t Plan::scratch_bytes() const {
  return reserved_bytes_ == 0 ? 0 : reserved_bytes_ + kScratchAlignment - 1;
}

void* Plan::reserve(int64_t bytes) {
  if (bytes < 0 || bytes >= Binding::kReachBytes - reserved_bytes_) {
    throw std::invalid_argument("the problem is too large: it needs over 8 TiB of scratch");
  }
  const uintptr_t slot = Binding::slot(Binding::kScratchRegion) + reserved_bytes_;
  reserved_bytes_ += (bytes + kScratchAlignment - 1) & -kScratchAlignment;
  return reinterpret_cast<void*>(slot);
}

void Plan::add_launch(const KernelName& kernel, const LaunchShape& shape,
                      std::span<const std::byte> params, std::span<const size_t> address_offsets,
                      std::span<const MapField> maps) {
  if (shape.blocks == 0) return;
  if (!is_launchable(shape, *card_)) {
    throw std::invalid_argument(card_->name + " cannot launch " +
                                describe_launch(kernel.expression, shape));
  }
  launches_.reserve(kUsualLaunches);
  params_.reserve(kUsualParamsBytes);
  const size_t at = params_.size();
  launches_.push_back(
      {&Kernel::find(device_at(context_.device), kernel, params.size()), shape, at});
  params_.insert(params_.end(), params.begin(), params.end());
  for (const size_t offset : address_offsets) {
    uintptr_t address = 0;
    std::memcpy(&address, &params[offset], sizeof(address));
    if (Binding::is_slot(address)) addresses_.push_back({at + offset, address});
  }
  for (const MapField& field : maps) maps_.emplace_back(Map{field}).field.offset += at;
}

int64_t Plan::blocks_of(std::string_view header) const {
  for (const Launch& launch : launches_) {
    if (launch.kernel->name().header == header) return launch.shape.blocks;
  }
  return 0;
}

void Plan::prepare(std::span<const Plan> plans) {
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

void Plan::check_workspace(Workspace workspace) const {
  const int64_t bytes = workspace.data == nullptr ? 0 : workspace.bytes;
  if (bytes < scratch_bytes()) {
    throw std::invalid_argument(
        fmt::format("workspace has {} bytes, expected at least {}", bytes, scratch_bytes()));
  }
}

void Plan::run(const Binding& binding) {
  const auto is_compiled = [](const Launch& launch) { return launch.kernel->is_compiled(); };
  if (!std::ranges::all_of(launches_, is_compiled)) prepare({this, 1});
  if (!launches_.empty()) {
    const ContextGuard guard(context_.device);
    bind(binding);
    const uint64_t context = guard.id();
    for (const Launch& each : launches_) launch(each, context, binding.stream);
  }
  if (last_call_) last_call_(binding);
}

void Plan::run(Workspace workspace) {
  check_workspace(workspace);
  const uintptr_t scratch = Binding::scratch_base(workspace.data);
  run(Binding{context_.stream, {&scratch, 1}});
}

// The driver copies parameters as it launches, so an earlier run no longer needs them.
void Plan::bind(const Binding& binding) {
  for (const Address& address : addresses_) {
    const uintptr_t real = binding.real(address.slot);
    std::memcpy(&params_[address.at], &real, sizeof(real));
  }
  for (auto& [field, encoded_for] : maps_) {
    const void* data = binding.real(field.map.data());
    if (data == encoded_for) continue;
    std::byte* first = &params_[field.offset];
    field.map.encode(data, first);
    for (int copy = 1; copy < field.copies; ++copy) {
      std::memcpy(first + copy * kTensorMapBytes, first, kTensorMapBytes);
    }
    encoded_for = data;
  }
}

void Plan::launch(const Launch& launch, uint64_t context, void* stream) {
  const LaunchShape& shape = launch.shape;
  CUlaunchAttribute attributes[2] = {};
  unsigned count = 0;
  if (context_.dependent_launch && card_->hopper) {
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
  void* arguments[] = {&params_[launch.params_at]};
  Kernel& kernel = *launch.kernel;
  const auto description = [&] { return describe_launch(kernel.name().expression, shape); };
  if (settings().log) print_line("launch " + description());
  const CUresult result =
      driver().launch(&config, kernel.function(context, shape.shared_bytes), arguments, nullptr);
  if (result != CUDA_SUCCESS) throw_driver_error(result, "launching " + description());
}

}  // namespace narrowmm::cuda
