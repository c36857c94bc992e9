#include "cuda/runtime/plan.h"

#include <fmt/format.h>

#include <algorithm>
#include <stdexcept>

#include "cuda/runtime/kernel.h"

namespace narrowmm::cuda {
namespace {

using Launch = Launches::Launch;

constexpr int64_t kScratchAlignment = Binding::kAlignment;
constexpr uintptr_t kUnrealAddress = uintptr_t{1} << 40;
constexpr int kMostThreads = 1024;

template <class T>
T align_scratch(T bytes) {
  return (bytes + kScratchAlignment - 1) / kScratchAlignment * kScratchAlignment;
}

bool is_launchable(const LaunchShape& shape, const Card& card) {
  return shape.blocks > 0 && shape.blocks <= INT32_MAX && shape.threads > 0 &&
         shape.threads <= kMostThreads && shape.shared_bytes >= 0 &&
         shape.shared_bytes <= card.block_shared_bytes && shape.cluster_blocks > 0 &&
         shape.cluster_blocks <= card.cluster_blocks && shape.blocks % shape.cluster_blocks == 0;
}

}  // namespace

Plan::Plan(const Context& context) : Plan(context, {}, true) {}

Plan::Plan(const Context& context, Workspace workspace) : Plan(context, workspace, false) {}

Plan::Plan(const Context& context, Workspace workspace, bool dry)
    : context_(context),
      card_(&card_of(context)),
      workspace_(workspace),
      dry_(dry),
      launches_(context.device, context.dependent_launch && card_->hopper) {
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

void Plan::prepare(const std::vector<Plan>& plans) {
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

void Plan::run() {
  if (dry_) throw std::logic_error("a dry plan cannot be run");
  if (!has_real_scratch()) {
    throw std::invalid_argument(fmt::format("workspace has {} bytes, expected at least {}",
                                            workspace_.bytes, scratch_bytes()));
  }
  const auto is_compiled = [](const Launch& launch) { return launch.kernel->is_compiled(); };
  if (!std::ranges::all_of(launches_.all(), is_compiled)) prepare({*this});
  Recording* recording = Recording::current();
  if (recording == nullptr) return launches_.run({context_.stream});
  recording->add([kept = launches_](const Binding& binding) mutable { kept.run(binding); },
                 reserved_bytes_);
}

}  // namespace narrowmm::cuda
