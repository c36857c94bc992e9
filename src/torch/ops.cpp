// The PyTorch ops. _gemm and _moe allocate and return their result; _run and _query reach every
// registered Function.
#include <map>

#include "torch/call.h"
#include "torch/refusals.h"
#include "torch/stack_values.h"

namespace narrowmm::pytorch {
namespace {

std::map<std::string_view, const Function*>& registry() {
  static std::map<std::string_view, const Function*> functions;
  return functions;
}

void return_result(StableIValue* stack, std::string_view name) {
  TensorList inputs(stack[0]);
  const Text spec(stack[1]);
  const Function& function = Function::named(name, false);
  Call call(function.label, inputs.take(false), {}, spec.view());
  function.runner(call);
  stack[0] = torch::stable::detail::from(call.release_result());
}

void gemm_kernel(StableIValue* stack, uint64_t /*arguments*/, uint64_t /*results*/) {
  return_result(stack, "gemm");
}

void moe_kernel(StableIValue* stack, uint64_t /*arguments*/, uint64_t /*results*/) {
  return_result(stack, "moe");
}

// _query has one result and _run has none.
void function_kernel(StableIValue* stack, uint64_t /*arguments*/, uint64_t results) {
  TensorList inputs(stack[0]);
  TensorList outputs(stack[1]);
  const Text spec(stack[2]);
  const Text name(stack[3]);
  const bool asks = results != 0;
  const Function& function = Function::named(name.view(), asks);
  Call call(function.label, inputs.take(false), outputs.take(!asks), spec.view(), asks);
  if (asks) {
    stack[0] = torch::stable::detail::from(function.query(call));
  } else {
    function.runner(call);
  }
}

}  // namespace

Function::Function(const char* name, const char* error_label, Runner run)
    : label(error_label), runner(run) {
  registry()[name] = this;
}

Function::Function(const char* name, const char* error_label, Query ask)
    : label(error_label), query(ask) {
  registry()[name] = this;
}

const Function& Function::named(std::string_view name, bool asks) {
  const auto found = registry().find(name);
  if (found == registry().end() || asks != (found->second->query != nullptr)) {
    throw std::invalid_argument("narrowmm: this op has no function " + std::string(name));
  }
  return *found->second;
}

STABLE_TORCH_LIBRARY_FRAGMENT(narrowmm, library) {
  library.def("_gemm(Tensor[] inputs, str spec) -> Tensor");
  library.def("_moe(Tensor[] inputs, str spec) -> Tensor");
  library.def("_run(Tensor[] inputs, Tensor(a!)[] outputs, str spec, str function) -> ()");
  library.def("_query(Tensor[] inputs, Tensor[] outputs, str spec, str function) -> str");
}

STABLE_TORCH_LIBRARY_IMPL(narrowmm, CompositeExplicitAutograd, library) {
  library.impl("_gemm", noting_refusals<gemm_kernel>);
  library.impl("_moe", noting_refusals<moe_kernel>);
  library.impl("_run", noting_refusals<function_kernel>);
  library.impl("_query", noting_refusals<function_kernel>);
}

}  // namespace narrowmm::pytorch
