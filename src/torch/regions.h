// A call's memory as the regions of a plan. Tensors that overlap share a region, so their slots are
// as far apart as their addresses.
#pragma once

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
  Regions(std::span<const Tensor> inputs, std::span<const Tensor> outputs);

  size_t count() const { return count_; }
  const Tensor& tensor(size_t index) const { return *members_[index].tensor; }
  void* address(size_t index) const { return pointer_to(members_[index].begin); }
  // Null for a tensor that has no address.
  void* slot(size_t index) const;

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

  void add(const Tensor& tensor);

  size_t count_ = 0;
  std::array<Member, kMostTensors> members_;
  std::array<uintptr_t, kFirstCopyRegion + kMostTensors> bases_;
};

}  // namespace narrowmm::pytorch
