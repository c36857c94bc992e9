// The argument of finalize_kernel. Shared by host and device.
#pragma once

#include "narrowmm/matrix.h"

namespace narrowmm::stages {

inline constexpr int kFinalizeThreads = 128;
inline constexpr int kFinalizeColumns = 8;  // per thread and step

struct FinalizeParams {
  Matrix rows;
  Matrix out;
  const int32_t* slot_to_row;
  Vector weights;
  int32_t slots_per_token;
  int32_t threads_per_token;
  bool slots_ready;   // slot_to_row and the weights are complete before the kernel starts
  bool starts_early;  // few blocks, which will wait for a GEMM
};

}  // namespace narrowmm::stages
