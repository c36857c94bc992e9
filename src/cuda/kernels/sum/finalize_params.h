// The arguments of finalize_kernel and clear_kernel. Shared by host and device.
#pragma once

#include "cuda/kernels/quantize/rows_params.h"

namespace narrowmm::stages {

inline constexpr int kFinalizeThreads = 128;
inline constexpr int kFinalizeColumns = 8;  // a run: what a lane loads at once
inline constexpr int kFinalizeWarpColumns = 32 * kFinalizeColumns;
inline constexpr int kCacheLineBytes = 128;

struct FinalizeParams {
  Matrix rows;
  Matrix out;
  const int32_t* slot_to_row;
  Vector weights;
  int32_t slots_per_token;
  int32_t segments;    // of a token, each for one warp
  bool slots_ready;    // slot_to_row and the weights are complete before the kernel starts
  bool starts_early;   // few blocks, which will wait for a GEMM
  bool discards_rows;  // nothing else reads them, and each starts a line of the cache
};

struct ClearParams {
  Matrix out;
  LaunchOrder order;
};

}  // namespace narrowmm::stages
