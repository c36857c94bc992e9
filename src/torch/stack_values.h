// A boxed kernel owns what is on its stack; each of these takes over some of it. Boxing by hand
// saves an allocation per tensor.
#pragma once

#include <torch/csrc/stable/library.h>

#include <memory>
#include <string_view>
#include <vector>

#include "torch/tensor.h"

namespace narrowmm::pytorch {

class Text {
 public:
  explicit Text(StableIValue value)
      : handle_(torch::stable::detail::to<StringHandle>(value), torch_delete_string) {}

  std::string_view view() const {
    const char* data = nullptr;
    size_t length = 0;
    check_torch(
        torch_string_c_str(handle_.get(), &data) | torch_string_length(handle_.get(), &length),
        "reading a string");
    return {data, length};
  }

 private:
  std::unique_ptr<StringOpaque, decltype(&torch_delete_string)> handle_;
};

class TensorList {
 public:
  explicit TensorList(StableIValue value)
      : list_(torch::stable::detail::to<StableListHandle>(value)) {
    torch_list_size(list_, &size_);
  }
  ~TensorList() {
    while (taken_ < size_) aoti_torch_delete_tensor_object(next());
    torch_delete_list(list_);
  }
  TensorList(const TensorList&) = delete;
  TensorList& operator=(const TensorList&) = delete;

  std::vector<Tensor> take(bool written) {
    std::vector<Tensor> tensors;
    tensors.reserve(size_);
    while (taken_ < size_) tensors.emplace_back(next(), written);
    return tensors;
  }

 private:
  AtenTensorHandle next() {
    StableIValue item = 0;
    torch_list_get_item(list_, taken_++, &item);
    return torch::stable::detail::to<AtenTensorHandle>(item);
  }

  StableListHandle list_;
  size_t size_ = 0;
  size_t taken_ = 0;
};

}  // namespace narrowmm::pytorch
