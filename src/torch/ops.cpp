// The PyTorch ops. _gemm and _moe allocate and return their result; _run and _query reach every
// registered Function. The kernels are boxed by hand, which saves an allocation per tensor.
#include <torch/csrc/stable/library.h>

#include <map>

#include "torch/arguments.h"

namespace narrowmm::pytorch {
namespace {

struct Registered {
  const char* label;
  Function::Runner runner;
  Function::Query query;
};

std::map<std::string_view, Registered>& registry() {
  static std::map<std::string_view, Registered> functions;
  return functions;
}

// A kernel owns what is on its stack; each of these takes over one value.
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

void return_result(StableIValue* stack, const char* label, Function::Runner runner) {
  TensorList inputs(stack[0]);
  const Text spec(stack[1]);
  Call call(label, inputs.take(false), {}, spec.view());
  runner(call);
  stack[0] = torch::stable::detail::from(call.release_result());
}

void gemm_kernel(StableIValue* stack, uint64_t /*arguments*/, uint64_t /*results*/) {
  return_result(stack, "gemm", run_gemm);
}

void moe_kernel(StableIValue* stack, uint64_t /*arguments*/, uint64_t /*results*/) {
  return_result(stack, "moe", run_moe);
}

// _query has one result and _run has none.
void function_kernel(StableIValue* stack, uint64_t /*arguments*/, uint64_t results) {
  TensorList inputs(stack[0]);
  TensorList outputs(stack[1]);
  const Text spec(stack[2]);
  const Text name(stack[3]);
  const bool asks = results != 0;
  const auto found = registry().find(name.view());
  if (found == registry().end() || asks != (found->second.query != nullptr)) {
    throw std::invalid_argument("narrowmm: this op has no function " + std::string(name.view()));
  }
  const Registered& function = found->second;
  Call call(function.label, inputs.take(false), outputs.take(!asks), spec.view(), asks);
  if (asks) {
    stack[0] = torch::stable::detail::from(function.query(call));
  } else {
    function.runner(call);
  }
}

}  // namespace

Function::Function(const char* name, const char* label, Runner runner) {
  registry()[name] = {label, runner, nullptr};
}

Function::Function(const char* name, const char* label, Query query) {
  registry()[name] = {label, nullptr, query};
}

STABLE_TORCH_LIBRARY_FRAGMENT(narrowmm, library) {
  library.def("_gemm(Tensor[] inputs, str spec) -> Tensor");
  library.def("_moe(Tensor[] inputs, str spec) -> Tensor");
  library.def("_run(Tensor[] inputs, Tensor(a!)[] outputs, str spec, str function) -> ()");
  library.def("_query(Tensor[] inputs, Tensor[] outputs, str spec, str function) -> str");
}

STABLE_TORCH_LIBRARY_IMPL(narrowmm, CompositeExplicitAutograd, library) {
  library.impl("_gemm", gemm_kernel);
  library.impl("_moe", moe_kernel);
  library.impl("_run", function_kernel);
  library.impl("_query", function_kernel);
}

}  // namespace narrowmm::pytorch
