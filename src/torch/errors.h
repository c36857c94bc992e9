// Errors that Python has types of its own for. PyTorch raises all of an op's errors as
// RuntimeError, so each thread notes its last one, which module.cpp can raise again as it should
// be.
#pragma once

#include <torch/csrc/stable/library.h>

#include <exception>

namespace narrowmm::pytorch {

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
