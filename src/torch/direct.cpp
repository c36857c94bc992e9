// This alone reaches outside PyTorch's stable ABI. It takes the first field of a Python tensor as
// its handle, and wraps a result with a C++ function of PyTorch's. Both are tried once at import.
#include "torch/direct.h"

#include <dlfcn.h>

#include <cstring>

#include "torch/function.h"

namespace narrowmm::pytorch {
namespace {

PyTypeObject* tensor_type;
PyObject* dispatch_name;
PyObject* no_dispatch;
PyObject* (*wrap)(AtenTensorHandle);

// Null unless it is a tensor that leaves its ops to PyTorch's own kernels.
AtenTensorHandle handle_of(PyObject* object) {
  auto* type = reinterpret_cast<PyObject*>(Py_TYPE(object));
  if (Py_TYPE(object) != tensor_type &&
      (PyType_IsSubtype(Py_TYPE(object), tensor_type) == 0 ||
       Reference(PyObject_GetAttr(type, dispatch_name)).get() != no_dispatch)) {
    return nullptr;
  }
  return reinterpret_cast<AtenTensorHandle>(object + 1);
}

// PyTorch negates lazily in one case, z.conj().imag, which starts half way into a complex number.
bool is_as_stored(const Tensor& tensor) {
  return tensor.data != nullptr && reinterpret_cast<uintptr_t>(tensor.data) % 8 == 0 &&
         !tensor.device.is_meta();
}

// The tuple keeps them alive. False if one needs the dispatcher.
bool borrow(PyObject* tuple, bool written, std::vector<Tensor>& tensors) {
  const Py_ssize_t size = PyTuple_Size(tuple);
  if (size < 0) throw PythonError();
  tensors.reserve(size);
  for (Py_ssize_t index = 0; index < size; ++index) {
    AtenTensorHandle handle = handle_of(PyTuple_GetItem(tuple, index));
    if (handle == nullptr) return false;
    if (!is_as_stored(tensors.emplace_back(handle, written, Ownership::kBorrowed))) return false;
  }
  return true;
}

std::string_view text_of(PyObject* object) {
  Py_ssize_t size = 0;
  const char* text = PyUnicode_AsUTF8AndSize(object, &size);
  if (text == nullptr) throw PythonError();
  return {text, static_cast<size_t>(size)};
}

}  // namespace

bool try_direct_calls() {
  void* library = dlopen("libtorch_python.so", RTLD_LAZY | RTLD_NOLOAD);
  if (library == nullptr) return false;
  // PyObject* THPVariable_Wrap(const at::TensorBase&)
  wrap =
      reinterpret_cast<decltype(wrap)>(dlsym(library, "_Z16THPVariable_WrapRKN2at10TensorBaseE"));
  PyObject* type = torch_attribute("Tensor").release();
  if (wrap == nullptr || type == nullptr) return false;
  tensor_type = reinterpret_cast<PyTypeObject*>(type);
  dispatch_name = PyUnicode_InternFromString("__torch_dispatch__");
  no_dispatch = PyObject_GetAttr(type, dispatch_name);

  // A handle points to the address of the tensor's implementation.
  const int64_t size = 1;
  const Tensor tensor =
      Tensor::empty({&size, 1}, aoti_torch_dtype_uint8(), {aoti_torch_device_type_cpu(), -1});
  const Reference wrapped(wrap(tensor.handle()));
  AtenTensorHandle found = wrapped ? handle_of(wrapped.get()) : nullptr;
  return found != nullptr && std::memcmp(found, tensor.handle(), sizeof(void*)) == 0;
}

PyObject* run_directly(PyObject* /*module*/, PyObject* const* arguments, Py_ssize_t count) {
  return raising([&] {
    if (count != 4) throw std::invalid_argument("narrowmm: a direct call takes four arguments");
    std::vector<Tensor> inputs;
    std::vector<Tensor> outputs;
    if (!borrow(arguments[0], false, inputs) || !borrow(arguments[1], true, outputs)) {
      return Py_NewRef(Py_False);
    }
    const Described described{text_of(arguments[2]), inputs, outputs};
    const Function& function = Functions::named(text_of(arguments[3]), false);
    // Lets other Python threads run.
    std::unique_ptr<PyThreadState, decltype(&PyEval_RestoreThread)> unlocked(PyEval_SaveThread(),
                                                                             PyEval_RestoreThread);
    const std::optional<Tensor> result = run(function, described);
    unlocked.reset();
    return result ? wrap(result->handle()) : Py_NewRef(Py_None);
  });
}

}  // namespace narrowmm::pytorch
