// The two PyTorch ops, through which any Function can be run or asked.
#include <algorithm>

#include "core/error.h"
#include "torch/errors.h"
#include "torch/function.h"
#include "torch/stack_values.h"

namespace narrowmm::pytorch {
namespace {

std::vector<const Function*>& registry() {
  static std::vector<const Function*> functions;
  return functions;
}

template <bool kAsks>
void kernel(StableIValue* stack) {
  TensorList input_list(stack[0]);
  TensorList output_list(stack[1]);
  const Text description(stack[2]);
  const Text name(stack[3]);
  const Function& function = Function::named(name.view(), kAsks);
  std::vector<Tensor> inputs = input_list.take(false);
  std::vector<Tensor> outputs = output_list.take(!kAsks);
  const Described described{description.view(), inputs, outputs};
  if constexpr (kAsks) {
    Call call(function.label, described, Call::Mode::kPlan);
    stack[0] = torch::stable::detail::from(function.query(call));
  } else if (run(function, described)) {
    refuse(function.label, "out is missing: an op returns nothing");
  }
}

}  // namespace

Function::Function(const char* function_name, const char* error_label, Runner run, Reader read,
                   Planner plan)
    : name(function_name), label(error_label), reader(read), runner(run), planner(plan) {
  registry().push_back(this);
}

Function::Function(const char* function_name, const char* error_label, Query ask, Reader read)
    : name(function_name), label(error_label), reader(read), query(ask) {
  registry().push_back(this);
}

const Function& Function::named(std::string_view name, bool asks) {
  const auto found = std::ranges::find_if(registry(), [&](const Function* function) {
    return asks == (function->query != nullptr) && name == function->name;
  });
  if (found == registry().end()) refuse("narrowmm", "this op has no function {}", name);
  return **found;
}

std::span<const Function* const> Function::all() { return registry(); }

STABLE_TORCH_LIBRARY_FRAGMENT(narrowmm, library) {
  library.def("_run(Tensor[] inputs, Tensor(a!)[] outputs, str description, str function) -> ()");
  library.def("_query(Tensor[] inputs, Tensor[] outputs, str description, str function) -> str");
}

STABLE_TORCH_LIBRARY_IMPL(narrowmm, CompositeExplicitAutograd, library) {
  library.impl("_run", noting_errors<kernel<false>>);
  library.impl("_query", noting_errors<kernel<true>>);
}

}  // namespace narrowmm::pytorch
