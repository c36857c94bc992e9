// GEMM through cuBLAS proper.
#pragma once

#include <memory>
#include <mutex>

#include "narrowmm/blas.h"

namespace narrowmm::cuda {

// A cuBLAS handle holds its stream and workspace, so calls on it take turns.
class ClassicBlas {
 public:
  // Without a borrowed handle, the first call makes one.
  explicit ClassicBlas(void* borrowed) : handle_(borrowed, [](void*) {}) {}

  // The problem has been checked and has its types.
  void gemm(const Context& context, const blas::Problem& problem, int algorithm,
            Workspace workspace);

 private:
  std::mutex mutex_;
  std::shared_ptr<void> handle_;
};

}  // namespace narrowmm::cuda
