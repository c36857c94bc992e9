// The extension module: what an op cannot do. Loading it also registers the ops.
#include "torch/direct.h"

#include "core/interrupt.h"
#include "narrowmm/tuning.h"

namespace narrowmm::pytorch {
namespace {

constexpr char kScopeName[] = "narrowmm.TuningScope";

// Takes the text of an op's RuntimeError. Raises our own error if it was that one.
PyObject* raise_last_error(PyObject* /*module*/, PyObject* message) {
  return raising([&] {
    try {
      if (last_error) std::rethrow_exception(std::exchange(last_error, nullptr));
    } catch (const std::exception& error) {
      const Reference text(PyUnicode_FromFormat("%s", error.what()));
      if (text && PyUnicode_Contains(message, text.get()) == 1) throw;
    }
    return PyErr_Occurred() == nullptr ? Py_NewRef(Py_None) : nullptr;
  });
}

// Takes progress(problem, done, total), which the caller keeps alive until end_tuning().
PyObject* begin_tuning(PyObject* /*module*/, PyObject* progress) {
  auto* scope = new TuningScope([progress](const TuningProgress& now) {
    call_python([&] {
      return Reference(PyObject_CallFunction(progress, "sii", now.problem.c_str(), now.done,
                                             now.total)) != nullptr;
    });
  });
  return PyCapsule_New(scope, kScopeName, nullptr);
}

PyObject* end_tuning(PyObject* /*module*/, PyObject* capsule) {
  const std::unique_ptr<TuningScope> scope(
      static_cast<TuningScope*>(PyCapsule_GetPointer(capsule, kScopeName)));
  Reference list(scope ? PyList_New(0) : nullptr);
  if (!list) return nullptr;
  for (const TuningResult& result : scope->results()) {
    const Reference item(Py_BuildValue("ssdd", result.problem.c_str(), result.config.c_str(),
                                       result.microseconds, result.default_microseconds));
    if (!item || PyList_Append(list.get(), item.get()) != 0) return nullptr;
  }
  return list.release();
}

// Takes an absolute path, as bytes.
PyObject* set_tuning_file(PyObject* /*module*/, PyObject* path) {
  return raising([&] {
    const char* bytes = PyBytes_AsString(path);
    if (bytes == nullptr) throw PythonError();
    use_tuning_file(bytes);
    return Py_NewRef(Py_None);
  });
}

PyObject* get_tuning_file(PyObject* /*module*/, PyObject* /*nothing*/) {
  return raising([] { return PyUnicode_DecodeFSDefault(tuning_file().c_str()); });
}

PyMethodDef methods[] = {
    {"run_directly", reinterpret_cast<PyCFunction>(reinterpret_cast<void*>(run_directly)),
     METH_FASTCALL},
    {"raise_last_error", raise_last_error, METH_O},
    {"begin_tuning", begin_tuning, METH_O},
    {"end_tuning", end_tuning, METH_O},
    {"set_tuning_file", set_tuning_file, METH_O},
    {"get_tuning_file", get_tuning_file, METH_NOARGS},
    {},
};

PyModuleDef definition{PyModuleDef_HEAD_INIT, "extension", nullptr, -1, methods};

}  // namespace
}  // namespace narrowmm::pytorch

PyMODINIT_FUNC PyInit_extension() {
  using namespace narrowmm::pytorch;
  narrowmm::interrupt_check = [] { call_python([] { return PyErr_CheckSignals() == 0; }); };
  return raising([] {
    const bool direct = try_direct_calls();
    PyErr_Clear();
    PyObject* module = PyModule_Create(&definition);
    if (module != nullptr) PyModule_AddIntConstant(module, "has_direct_calls", direct ? 1 : 0);
    return module;
  });
}
