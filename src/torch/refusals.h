// Newer PyTorch raises an op's std::invalid_argument as RuntimeError, and the stable ABI has no way
// to ask for ValueError. So each thread notes its last refusal, and call_op() in
// python/narrowmm/_native/library.py recognises it.
#pragma once

#include <torch/csrc/stable/library.h>

#include <cstdint>
#include <stdexcept>

namespace narrowmm::pytorch {

void note_refusal(const char* message);

template <auto kKernel>
void noting_refusals(StableIValue* stack, uint64_t arguments, uint64_t results) {
  try {
    kKernel(stack, arguments, results);
  } catch (const std::invalid_argument& error) {
    note_refusal(error.what());
    throw;
  }
}

}  // namespace narrowmm::pytorch
