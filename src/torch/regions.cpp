#include "torch/regions.h"

#include <algorithm>
#include <stdexcept>

#include "cuda/runtime/recording.h"

namespace narrowmm::pytorch {
namespace {

using cuda::Binding;

void* pointer_to(uintptr_t address) {
  return reinterpret_cast<void*>(address);  // NOLINT(performance-no-int-to-ptr)
}

uintptr_t aligned_down(uintptr_t address) { return address & -Binding::kAlignment; }

int64_t spanned_bytes(const Tensor& tensor) {
  int64_t last_item = 0;
  for (int dim = 0; dim < tensor.dims(); ++dim) {
    if (tensor.sizes[dim] == 0) return 0;
    last_item += (tensor.sizes[dim] - 1) * tensor.strides[dim];
  }
  return (last_item + 1) * tensor.item_bytes();
}

}  // namespace

Regions::Regions(std::span<const Tensor> inputs, std::span<const Tensor> outputs) {
  if (inputs.size() + outputs.size() > kMostTensors) {
    throw std::invalid_argument("narrowmm: a call has more tensors than any function takes");
  }
  for (const Tensor& tensor : inputs) add(tensor);
  for (const Tensor& tensor : outputs) add(tensor);
}

void Regions::add(const Tensor& tensor) {
  const auto begin = reinterpret_cast<uintptr_t>(tensor.data);
  Member& added = members_[count_];
  added = {&tensor, begin, begin + spanned_bytes(tensor), count_};
  bases_[count_] = aligned_down(begin);
  for (const Member& earlier : std::span(members_).first(count_++)) {
    if (std::max(earlier.begin, added.begin) >= std::min(earlier.end, added.end)) continue;
    const size_t kept = std::min(earlier.region, added.region);
    const size_t merged = std::max(earlier.region, added.region);
    for (Member& member : std::span(members_).first(count_)) {
      if (member.region == merged) member.region = kept;
    }
  }
}

void* Regions::placeholder(size_t index) const {
  const Member& member = members_[index];
  if (member.begin == 0) return nullptr;
  return pointer_to(Binding::placeholder(member.region) + member.begin - bases_[member.region]);
}

void* Regions::result_placeholder() const { return pointer_to(Binding::placeholder(count_)); }

Workspace Regions::scratch_placeholder() const {
  return {pointer_to(Binding::placeholder(count_ + 1)), Binding::kReachBytes};
}

std::span<const uintptr_t> Regions::bases(void* result, void* scratch) {
  bases_[count_] = reinterpret_cast<uintptr_t>(result);  // as aligned as cudaMalloc's memory
  bases_[count_ + 1] = aligned_down(reinterpret_cast<uintptr_t>(scratch) + Binding::kAlignment - 1);
  return std::span(bases_).first(count_ + 2);
}

}  // namespace narrowmm::pytorch
