// Python's limited API from C++: references, its lock, and exceptions that cross both ways.
#pragma once

#include <Python.h>

#include <memory>
#include <new>
#include <stdexcept>

#include "torch/tensor.h"

namespace narrowmm::pytorch {

using Reference = std::unique_ptr<PyObject, decltype([](PyObject* object) { Py_DecRef(object); })>;

// An exception of Python's, on its way through C++. The thread keeps it until raise() takes it.
struct PythonError : std::runtime_error {
  PythonError() : runtime_error("narrowmm: the call was interrupted") {
    for (PyObject* stale : kept) Py_DecRef(stale);
    PyErr_Fetch(&kept[0], &kept[1], &kept[2]);
  }
  static inline thread_local PyObject* kept[3] = {};
};

// Runs `body` under Python's lock, from any thread. False means that it has set an exception.
void call_python(auto body) {
  struct Lock {
    PyGILState_STATE state = PyGILState_Ensure();
    ~Lock() { PyGILState_Release(state); }
  } lock;
  if (!body()) throw PythonError();
}

inline Reference torch_attribute(const char* name) {
  const Reference torch(PyImport_ImportModule("torch"));
  return Reference(torch ? PyObject_GetAttrString(torch.get(), name) : nullptr);
}

// Gives what `body` returns, or sets the Python exception that suits what it throws.
PyObject* raising(auto body) {
  try {
    return body();
  } catch (const PythonError&) {
    auto& [type, value, traceback] = PythonError::kept;
    PyErr_Restore(type, value, traceback);
    type = value = traceback = nullptr;
  } catch (const OutOfGpuMemory& error) {
    if (const Reference type = torch_attribute("OutOfMemoryError")) {
      PyErr_SetString(type.get(), error.what());
    }
  } catch (const std::invalid_argument& error) {
    PyErr_Format(PyExc_ValueError, "%s", error.what());
  } catch (const std::bad_alloc&) {
    PyErr_NoMemory();
  } catch (const std::exception& error) {
    PyErr_Format(PyExc_RuntimeError, "%s", error.what());
  }
  return nullptr;
}

// PyTorch raises all of an op's errors as RuntimeError. So each thread notes its last one, which
// module.cpp raises again with the type that suits it.
inline thread_local std::exception_ptr last_error;

template <auto kKernel>
void noting_errors(StableIValue* stack, uint64_t /*arguments*/, uint64_t /*results*/) {
  try {
    kKernel(stack);
  } catch (const std::exception&) {
    last_error = std::current_exception();
    throw;
  }
}

}  // namespace narrowmm::pytorch
