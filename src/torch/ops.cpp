// The PyTorch ops. _gemm and _moe allocate and return their result; _run and _query reach every
// registered Function. The kernels are boxed by hand, which saves an allocation per tensor.
// Overloads such as _gemm.of3 take their tensors one by one, which Python passes a microsecond
// sooner than a list.
#include <torch/csrc/stable/library.h>

#include <map>

#include "torch/arguments.h"
#include "torch/interpreter_lock.h"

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

// Tensors that are arguments of their own.
class TensorArguments {
 public:
  explicit TensorArguments(std::span<const StableIValue> values) : values_(values) {}
  ~TensorArguments() {
    while (taken_ < values_.size()) aoti_torch_delete_tensor_object(next());
  }
  TensorArguments(const TensorArguments&) = delete;
  TensorArguments& operator=(const TensorArguments&) = delete;

  std::vector<Tensor> take() {
    std::vector<Tensor> tensors;
    tensors.reserve(values_.size());
    while (taken_ < values_.size()) tensors.emplace_back(next());
    return tensors;
  }

 private:
  AtenTensorHandle next() { return torch::stable::detail::to<AtenTensorHandle>(values_[taken_++]); }

  std::span<const StableIValue> values_;
  size_t taken_ = 0;
};

// An op that returns its result, and the counts of tensors that have an overload.
struct Returning {
  const char* label;
  Function::Runner runner;
  int least_tensors;
  int most_tensors;

  std::string overload(int tensors) const {
    return std::string("_") + label + ".of" + std::to_string(tensors);
  }

  StableIValue result(std::vector<Tensor> inputs, const Text& spec, bool eager) const {
    InterpreterLock while_letting_go;
    Call call(label, std::move(inputs), {}, spec.view());
    runner(call);
    if (eager) while_letting_go.take();
    return torch::stable::detail::from(call.release_result());
  }
};

constexpr Returning kGemm{"gemm", run_gemm, 2, 6};
constexpr Returning kMoe{"moe", run_moe, 4, 13};

template <const Returning& kOp>
void list_kernel(StableIValue* stack, uint64_t /*arguments*/, uint64_t /*results*/) {
  TensorList inputs(stack[0]);
  const Text spec(stack[1]);
  stack[0] = kOp.result(inputs.take(false), spec, false);
}

template <const Returning& kOp>
void overload_kernel(StableIValue* stack, uint64_t arguments, uint64_t /*results*/) {
  const Text spec(stack[0]);
  TensorArguments inputs({stack + 1, arguments - 1});
  stack[0] = kOp.result(inputs.take(), spec, true);
}

void define_overloads(auto& library, const Returning& op) {
  std::string parameters = "str spec";
  for (int tensors = 1; tensors <= op.most_tensors; ++tensors) {
    parameters += ", Tensor input" + std::to_string(tensors);
    if (tensors < op.least_tensors) continue;
    library.def((op.overload(tensors) + "(" + parameters + ") -> Tensor").c_str());
  }
}

template <const Returning& kOp>
void implement_overloads(auto& library) {
  for (int tensors = kOp.least_tensors; tensors <= kOp.most_tensors; ++tensors) {
    library.impl(kOp.overload(tensors).c_str(), overload_kernel<kOp>);
  }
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
  define_overloads(library, kGemm);
  define_overloads(library, kMoe);
}

STABLE_TORCH_LIBRARY_IMPL(narrowmm, CompositeExplicitAutograd, library) {
  library.impl("_gemm", list_kernel<kGemm>);
  library.impl("_moe", list_kernel<kMoe>);
  library.impl("_run", function_kernel);
  library.impl("_query", function_kernel);
  implement_overloads<kGemm>(library);
  implement_overloads<kMoe>(library);
}

}  // namespace narrowmm::pytorch
