// Runs a Function for Python without PyTorch's dispatcher, when nothing but us would see the call.
// python/narrowmm/_native/call.py decides that, and calls the op otherwise.
#pragma once

#include "torch/python.h"

namespace narrowmm::pytorch {

// Whether run_directly() works with this PyTorch. Call it once, before that.
bool try_direct_calls();

// Takes the arguments of the op _run. Gives the result; or None if there is none; or False, having
// done nothing, if a tensor needs the dispatcher.
PyObject* run_directly(PyObject* module, PyObject* const* arguments, Py_ssize_t count);

}  // namespace narrowmm::pytorch
