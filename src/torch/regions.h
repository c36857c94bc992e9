// A call's memory as the regions of a plan. Tensors that overlap share a region, so their slots are
// as far apart as their addresses.
#pragma once

#include <algorithm>
#include <array>
#include <span>

#include "cuda/runtime/binding.h"
#include "torch/tensor.h"

namespace narrowmm::pytorch {

inline constexpr size_t kMostTensors = 64;  // more than any function has arguments for
inline constexpr size_t kResultRegion = cuda::Binding::kScratchRegion + 1;
inline constexpr size_t kFirstTensorRegion = kResultRegion + 1;
inline constexpr size_t kFirstCopyRegion = kFirstTensorRegion + kMostTensors;

inline void* pointer_to(uintptr_t address) { return reinterpret_cast<void*>(address); }

class Regions {
 public:
  // Tensors are numbered through the inputs, then the outputs.
  Regions(std::span<const Tensor> inputs, std::span<const Tensor> outputs) {
    if (inputs.size() + outputs.size() > kMostTensors) {
      throw std::invalid_argument("narrowmm: a call has more tensors than any function takes");
    }
    for (const Tensor& tensor : inputs) add(tensor);
    for (const Tensor& tensor : outputs) add(tensor);
  }

  size_t count() const { return count_; }
  const Tensor& tensor(size_t index) const { return *members_[index].tensor; }
  void* address(size_t index) const { return pointer_to(members_[index].begin); }
  // Null for a tensor that has no address.
  void* slot(size_t index) const {
    const Member& member = members_[index];
    if (member.begin == 0) return nullptr;
    return pointer_to(cuda::Binding::slot(member.region) + member.begin - bases_[member.region]);
  }

  // Puts a region that is no argument at the first aligned address from `data`. PyTorch's new
  // tensors start at one.
  void place(size_t region, const void* data) {
    bases_[region] = cuda::Binding::scratch_base(data);
  }
  std::span<const uintptr_t> bases() const { return bases_; }

 private:
  struct Member {
    const Tensor* tensor;
    uintptr_t begin;
    uintptr_t end;
    size_t region;  // that of its first member
  };

  void add(const Tensor& tensor) {
    const auto begin = reinterpret_cast<uintptr_t>(tensor.data);
    Member& added = members_[count_];
    added = {&tensor, begin, begin + tensor.spanned_bytes(), kFirstTensorRegion + count_};
    bases_[added.region] = begin & -cuda::Binding::kAlignment;
    for (const Member& earlier : std::span(members_).first(count_++)) {
      if (std::max(earlier.begin, added.begin) >= std::min(earlier.end, added.end)) continue;
      const size_t kept = std::min(earlier.region, added.region);
      const size_t merged = std::max(earlier.region, added.region);
      for (Member& member : std::span(members_).first(count_)) {
        if (member.region == merged) member.region = kept;
      }
    }
  }

  size_t count_ = 0;
  std::array<Member, kMostTensors> members_;
  std::array<uintptr_t, kFirstCopyRegion + kMostTensors> bases_;
};

}  // namespace narrowmm::pytorch
