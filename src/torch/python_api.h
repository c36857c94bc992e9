// The little of Python's stable ABI that we use. It is looked up in the running process, so that
// the build needs no Python headers and one binary serves every version.
#pragma once

#include <dlfcn.h>

#include <cstddef>
#include <memory>

namespace narrowmm::pytorch {

struct PythonObject;

struct PythonMethod {  // PyMethodDef
  static constexpr int kFastCall = 0x80;

  const char* name;
  PythonObject* (*function)(PythonObject* self, PythonObject* const* arguments, ptrdiff_t count);
  int flags = kFastCall;
  const char* documentation = nullptr;
};

class PythonApi {
  using Object = PythonObject;

  bool complete_ = true;

  template <class Symbol>
  Symbol* find(const char* name) {
    void* symbol = dlsym(RTLD_DEFAULT, name);
    complete_ &= symbol != nullptr;
    return reinterpret_cast<Symbol*>(symbol);
  }

  template <class Signature>
  using Pointer = Signature* const;

 public:
  bool is_complete() const { return complete_; }

  Pointer<void(Object*)> release = find<void(Object*)>("Py_DecRef");
  Pointer<Object*(Object*)> type_of = find<Object*(Object*)>("PyObject_Type");
  Pointer<int(Object*, Object*)> is_subtype = find<int(Object*, Object*)>("PyType_IsSubtype");
  Pointer<Object*(Object*, Object*)> attribute =
      find<Object*(Object*, Object*)>("PyObject_GetAttr");
  Pointer<Object*(const char*)> intern = find<Object*(const char*)>("PyUnicode_InternFromString");
  Pointer<const char*(Object*, ptrdiff_t*)> utf8 =
      find<const char*(Object*, ptrdiff_t*)>("PyUnicode_AsUTF8AndSize");
  Pointer<Object*(long)> boolean = find<Object*(long)>("PyBool_FromLong");
  Pointer<ptrdiff_t(Object*)> tuple_size = find<ptrdiff_t(Object*)>("PyTuple_Size");
  Pointer<Object*(Object*, ptrdiff_t)> tuple_item =
      find<Object*(Object*, ptrdiff_t)>("PyTuple_GetItem");
  Pointer<Object*(const PythonMethod*, Object*, Object*)> new_function =
      find<Object*(const PythonMethod*, Object*, Object*)>("PyCFunction_NewEx");
  Pointer<void*()> unlock = find<void*()>("PyEval_SaveThread");
  Pointer<void(void*)> lock = find<void(void*)>("PyEval_RestoreThread");
  Pointer<void()> clear_error = find<void()>("PyErr_Clear");
  Pointer<void(Object*, const char*)> raise = find<void(Object*, const char*)>("PyErr_SetString");
  Pointer<Object*> value_error = find<Object*>("PyExc_ValueError");
  Pointer<Object*> runtime_error = find<Object*>("PyExc_RuntimeError");
  Pointer<Object*> memory_error = find<Object*>("PyExc_MemoryError");
};

inline const PythonApi& python() {
  static const PythonApi api;
  return api;
}

struct PythonRelease {
  void operator()(PythonObject* object) const { python().release(object); }
};
using PythonReference = std::unique_ptr<PythonObject, PythonRelease>;

// Lets other Python threads run.
class Unlocked {
 public:
  Unlocked() : state_(python().unlock()) {}
  ~Unlocked() { python().lock(state_); }
  Unlocked(const Unlocked&) = delete;
  Unlocked& operator=(const Unlocked&) = delete;

 private:
  void* state_;
};

}  // namespace narrowmm::pytorch
