#include "torch/regions.h"

#include <algorithm>
#include <stdexcept>

namespace narrowmm::pytorch {
namespace {

using cuda::Binding;

uintptr_t aligned_down(uintptr_t address) { return address & -Binding::kAlignment; }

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
  added = {&tensor, begin, begin + tensor.spanned_bytes(), kFirstTensorRegion + count_};
  bases_[added.region] = aligned_down(begin);
  for (const Member& earlier : std::span(members_).first(count_++)) {
    if (std::max(earlier.begin, added.begin) >= std::min(earlier.end, added.end)) continue;
    const size_t kept = std::min(earlier.region, added.region);
    const size_t merged = std::max(earlier.region, added.region);
    for (Member& member : std::span(members_).first(count_)) {
      if (member.region == merged) member.region = kept;
    }
  }
}

void* Regions::slot(size_t index) const {
  const Member& member = members_[index];
  if (member.begin == 0) return nullptr;
  return pointer_to(Binding::slot(member.region) + member.begin - bases_[member.region]);
}

}  // namespace narrowmm::pytorch
