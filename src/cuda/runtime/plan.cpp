#include "cuda/runtime/plan.h"

#include <fmt/format.h>

#include <algorithm>
#include <stdexcept>

#include "cuda/runtime/kernel.h"

namespace narrowmm::cuda {
namespace {

using Launch = Launches::Launch;

constexpr int64_t kScratchAlignment = Binding::kAlignment;
constexpr int kMostThreads = 1024;

bool is_launchable(const LaunchShape& shape, const Card& card) {
  return shape.blocks > 0 && shape.blocks <= INT32_MAX && shape.threads > 0 &&
         shape.threads <= kMostThreads && shape.shared_bytes >= 0 &&
         shape.shared_bytes <= card.block_shared_bytes && shape.cluster_blocks > 0 &&
         shape.cluster_blocks <= card.cluster_blocks && shape.blocks % shape.cluster_blocks == 0;
}

}  // namespace

Plan::Plan(const Context& context)
    : context_(context),
      card_(&card_of(context)),
      launches_(context.device, context.dependent_launch && card_->hopper) {}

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
                      const Parameters& parameters) {
  if (shape.blocks == 0) return;
  if (!is_launchable(shape, *card_)) {
    throw std::invalid_argument(card_->name + " cannot launch " +
                                describe_launch(kernel.expression, shape));
  }
  launches_.add(Kernel::find(device_at(context_.device), kernel, parameters.bytes.size()), shape,
                parameters);
}

int64_t Plan::blocks_of(std::string_view header) const {
  for (const Launch& launch : launches_.all()) {
    if (launch.kernel->name().header == header) return launch.shape.blocks;
  }
  return 0;
}

void Plan::prepare(std::span<const Plan> plans) {
  std::vector<Kernel*> kernels;
  for (const Plan& plan : plans) {
    for (const Launch& launch : plan.launches_.all()) kernels.push_back(launch.kernel);
  }
  Kernel::compile_all(std::move(kernels));
  for (const Plan& plan : plans) {
    for (const Launch& launch : plan.launches_.all()) launch.kernel->check_fit(launch.shape);
    if (plan.context_.device == kOfflineDevice) continue;
    const ContextGuard guard(plan.context_.device);
    for (const Launch& launch : plan.launches_.all()) {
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
  if (!compiled_) {
    const auto is_compiled = [](const Launch& launch) { return launch.kernel->is_compiled(); };
    if (!std::ranges::all_of(launches_.all(), is_compiled)) prepare({this, 1});
    compiled_ = true;
  }
  launches_.run(binding);
}

void Plan::run(Workspace workspace) {
  check_workspace(workspace);
  const uintptr_t scratch = Binding::scratch_base(workspace.data);
  run(Binding{context_.stream, {&scratch, 1}});
}

}  // namespace narrowmm::cuda
