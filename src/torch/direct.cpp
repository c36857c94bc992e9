// Runs a Function for Python without PyTorch's dispatcher, when nothing but us would see the call.
// python/narrowmm/_native/eager.py decides that, and calls the op otherwise.
//
// This alone reaches outside PyTorch's stable ABI. It takes the first field of a Python tensor as
// its handle, and wraps a result with a C++ function of PyTorch's. Both are tried once at import,
// and if either fails there is no direct call.
#include <cstring>
#include <new>
#include <optional>
#include <stdexcept>

#include "torch/call.h"
#include "torch/python_api.h"

namespace narrowmm::pytorch {
namespace {

struct Torch {
  PythonObject* tensor_type;
  ptrdiff_t object_bytes;  // of the header that every Python object has
  PythonObject* (*wrap)(AtenTensorHandle);
  PythonObject* dispatch_name = python().intern("__torch_dispatch__");
  PythonObject* no_dispatch = python().attribute(tensor_type, dispatch_name);

  // Null unless it is a tensor that leaves its ops to PyTorch's own kernels.
  AtenTensorHandle handle_of(PythonObject* object) const {
    const PythonApi& api = python();
    const PythonReference type(api.type_of(object));
    if (type.get() != tensor_type &&
        (api.is_subtype(type.get(), tensor_type) == 0 ||
         PythonReference(api.attribute(type.get(), dispatch_name)).get() != no_dispatch)) {
      return nullptr;
    }
    return reinterpret_cast<AtenTensorHandle>(reinterpret_cast<char*>(object) + object_bytes);
  }

  // A handle points to the address of the tensor's implementation.
  bool passes_trial() const {
    const int64_t size = 1;
    const Tensor tensor =
        Tensor::empty({&size, 1}, aoti_torch_dtype_uint8(), {aoti_torch_device_type_cpu(), -1});
    const PythonReference wrapped(wrap(tensor.handle()));
    AtenTensorHandle found = wrapped ? handle_of(wrapped.get()) : nullptr;
    return found != nullptr && std::memcmp(found, tensor.handle(), sizeof(void*)) == 0;
  }
};

const Torch* torch_api = nullptr;

// PyTorch negates lazily in one case, z.conj().imag, which starts half way into a complex number.
bool is_as_stored(const Tensor& tensor) {
  return tensor.data != nullptr && reinterpret_cast<uintptr_t>(tensor.data) % 8 == 0 &&
         !tensor.device.is_meta();
}

// The tuple keeps them alive. False if one needs the dispatcher.
bool borrow(PythonObject* tuple, bool written, std::vector<Tensor>& tensors) {
  const ptrdiff_t size = python().tuple_size(tuple);
  if (size < 0) return false;
  tensors.reserve(size);
  for (ptrdiff_t index = 0; index < size; ++index) {
    AtenTensorHandle handle = torch_api->handle_of(python().tuple_item(tuple, index));
    if (handle == nullptr) return false;
    if (!is_as_stored(tensors.emplace_back(handle, written, Ownership::kBorrowed))) return false;
  }
  return true;
}

std::optional<std::string_view> text_of(PythonObject* object) {
  ptrdiff_t size = 0;
  const char* text = python().utf8(object, &size);
  return text == nullptr ? std::nullopt : std::optional(std::string_view(text, size));
}

// Takes the arguments of the op _run. Gives the result; or True if there is none; or False, having
// done nothing.
PythonObject* try_to_run(std::span<PythonObject* const, 4> arguments) {
  std::vector<Tensor> inputs;
  std::vector<Tensor> outputs;
  const std::optional<std::string_view> spec = text_of(arguments[2]);
  const std::optional<std::string_view> name = spec ? text_of(arguments[3]) : std::nullopt;
  if (!name || !borrow(arguments[0], false, inputs) || !borrow(arguments[1], true, outputs)) {
    python().clear_error();
    return python().boolean(0);
  }
  const Function& function = Function::named(*name, false);
  Call call(function.label, std::move(inputs), std::move(outputs), *spec);
  {
    const Unlocked while_launching;
    function.runner(call);
  }
  return call.result() == nullptr ? python().boolean(1) : torch_api->wrap(call.result()->handle());
}

PythonObject* run(PythonObject* /*self*/, PythonObject* const* arguments, ptrdiff_t count) {
  const PythonApi& api = python();
  try {
    if (count != 4) throw std::invalid_argument("narrowmm: a direct call takes four arguments");
    return try_to_run(std::span<PythonObject* const, 4>(arguments, 4));
  } catch (const std::invalid_argument& error) {
    api.raise(*api.value_error, error.what());
  } catch (const std::bad_alloc& error) {
    api.raise(*api.memory_error, error.what());
  } catch (const std::exception& error) {
    api.raise(*api.runtime_error, error.what());
  }
  return nullptr;
}

constexpr PythonMethod kMethod{"run_directly", run};

PythonObject* new_direct_function(PythonObject* tensor_type, ptrdiff_t object_bytes) {
  void* library = dlopen("libtorch_python.so", RTLD_LAZY | RTLD_NOLOAD);
  // PyObject* THPVariable_Wrap(const at::TensorBase&)
  void* wrap =
      library == nullptr ? nullptr : dlsym(library, "_Z16THPVariable_WrapRKN2at10TensorBaseE");
  if (wrap == nullptr || !python().is_complete()) return nullptr;
  static const Torch found{tensor_type, object_bytes,
                           reinterpret_cast<decltype(Torch::wrap)>(wrap)};
  if (!found.passes_trial()) {
    python().clear_error();
    return nullptr;
  }
  torch_api = &found;
  return python().new_function(&kMethod, nullptr, nullptr);
}

}  // namespace
}  // namespace narrowmm::pytorch

// Takes torch.Tensor and object.__basicsize__, under Python's lock. Gives a new reference, or null.
extern "C" void* narrowmm_direct_function(narrowmm::pytorch::PythonObject* tensor_type,
                                          ptrdiff_t object_bytes) {
  return narrowmm::pytorch::new_direct_function(tensor_type, object_bytes);
}
