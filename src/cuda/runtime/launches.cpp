#include "cuda/runtime/launches.h"

#include <fmt/format.h>

#include <cstring>

#include "cuda/runtime/kernel.h"
#include "cuda/runtime/settings.h"

namespace narrowmm::cuda {
namespace {

// Enough for a layer.
constexpr size_t kUsualLaunches = 8;
constexpr size_t kUsualParamsBytes = 6144;

}  // namespace

std::string describe_launch(const std::string& kernel, const LaunchShape& shape) {
  return fmt::format("{} with {} blocks of {} threads in clusters of {} and {} shared bytes",
                     kernel, shape.blocks, shape.threads, shape.cluster_blocks, shape.shared_bytes);
}

void Launches::add(Kernel& kernel, const LaunchShape& shape, const Parameters& parameters) {
  launches_.reserve(kUsualLaunches);
  params_.reserve(kUsualParamsBytes);
  const size_t at = params_.size();
  launches_.push_back({&kernel, shape, at});
  params_.insert(params_.end(), parameters.bytes.begin(), parameters.bytes.end());
  for (const size_t offset : parameters.address_fields) {
    uintptr_t address = 0;
    std::memcpy(&address, &params_[at + offset], sizeof(address));
    if (Binding::is_slot(address)) addresses_.push_back({at + offset, address});
  }
  for (const MapField& field : parameters.maps) maps_.emplace_back(Map{field}).field.offset += at;
}

void Launches::run(const Binding& binding) {
  if (!launches_.empty()) {
    const ContextGuard guard(device_);
    bind(binding);
    const uint64_t context = guard.id();
    for (const Launch& each : launches_) launch(each, context, binding.stream);
  }
  if (last_call_) last_call_(binding);
}

// The driver copies parameters as it launches, so an earlier run no longer needs them.
void Launches::bind(const Binding& binding) {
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

void Launches::launch(const Launch& launch, uint64_t context, void* stream) {
  const LaunchShape& shape = launch.shape;
  CUlaunchAttribute attributes[2] = {};
  unsigned count = 0;
  if (dependent_) {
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
