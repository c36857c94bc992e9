// The two PyTorch ops, through which any Function can be run or asked.
#include <torch/csrc/stable/library.h>
#include <torch/csrc/stable/tensor.h>

#include "torch/function.h"
#include "torch/python.h"

namespace narrowmm::pytorch {
namespace {

using TensorList = std::vector<torch::stable::Tensor>;

// PyTorch 2.11's own conversion leaks a copy of each string.
std::string take_string(StableIValue value) {
  const std::unique_ptr<StringOpaque, decltype(&torch_delete_string)> handle(
      boxing::to<StringHandle>(value), torch_delete_string);
  const char* text = nullptr;
  size_t length = 0;
  check_torch(torch_string_c_str(handle.get(), &text) | torch_string_length(handle.get(), &length),
              "reading a string");
  return {text, length};
}

std::vector<Tensor> borrowed(const TensorList& list, bool written) {
  std::vector<Tensor> tensors;
  tensors.reserve(list.size());
  for (const auto& each : list) tensors.emplace_back(each.get(), written, Ownership::kBorrowed);
  return tensors;
}

// A boxed kernel owns what is on its stack.
template <bool kAsks>
void kernel(StableIValue* stack) {
  const auto input_list = boxing::to<TensorList>(stack[0]);
  const auto output_list = boxing::to<TensorList>(stack[1]);
  const std::string description = take_string(stack[2]);
  const Function& function = Functions::named(take_string(stack[3]), kAsks);
  std::vector<Tensor> inputs = borrowed(input_list, false);
  std::vector<Tensor> outputs = borrowed(output_list, !kAsks);
  const Described described{description, inputs, outputs};
  if constexpr (kAsks) {
    Call call(function.label, described, Call::Mode::kPlan);
    stack[0] = boxing::from(function.ask(call));
  } else if (run(function, described)) {
    refuse(function.label, "out is missing: an op returns nothing");
  }
}

}  // namespace

Functions::Functions(std::initializer_list<Function> added) {
  for (const Function& function : added) all().emplace(function.name, function);
}

std::map<std::string_view, Function>& Functions::all() {
  static std::map<std::string_view, Function> functions;
  return functions;
}

const Function& Functions::named(std::string_view name, bool asks) {
  const auto found = all().find(name);
  if (found == all().end() || asks != (found->second.ask != nullptr)) {
    refuse("narrowmm", "this op has no function {}", name);
  }
  return found->second;
}

STABLE_TORCH_LIBRARY_FRAGMENT(narrowmm, library) {
  library.def("_run(Tensor[] inputs, Tensor(a!)[] outputs, str description, str function) -> ()");
  library.def("_query(Tensor[] inputs, Tensor[] outputs, str description, str function) -> str");
}

STABLE_TORCH_LIBRARY_IMPL(narrowmm, CompositeExplicitAutograd, library) {
  library.impl("_run", noting_errors<kernel<false>>);
  library.impl("_query", noting_errors<kernel<true>>);
}

}  // namespace narrowmm::pytorch
