// A call's memory as the regions of a recording. Tensors that overlap share a region, so their
// placeholders are as far apart as their addresses. The result and the scratch come last.
#pragma once

#include <array>
#include <span>

#include "torch/tensor.h"

namespace narrowmm::pytorch {

class Regions {
 public:
  // Tensors are numbered through the inputs, then the outputs.
  Regions(std::span<const Tensor> inputs, std::span<const Tensor> outputs);

  size_t count() const { return count_; }
  const Tensor& tensor(size_t index) const { return *members_[index].tensor; }
  // Null for a tensor that has no address.
  void* placeholder(size_t index) const;
  void* result_placeholder() const;
  // Larger than any call needs.
  Workspace scratch_placeholder() const;

  // For Binding::bases. The scratch is used from its first aligned address.
  std::span<const uintptr_t> bases(void* result, void* scratch);

 private:
  static constexpr size_t kMostTensors = 62;  // more than any function has roles for

  struct Member {
    const Tensor* tensor;
    uintptr_t begin;
    uintptr_t end;
    size_t region;  // the index of its first member
  };

  void add(const Tensor& tensor);

  size_t count_ = 0;
  std::array<Member, kMostTensors> members_;
  std::array<uintptr_t, kMostTensors + 2> bases_;
};

}  // namespace narrowmm::pytorch
