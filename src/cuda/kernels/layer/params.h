// The arguments of the kernels that only some layers need. Shared by host and device.
#pragma once

#include "cuda/kernels/quantize/rows_params.h"
#include "narrowmm/activation.h"

namespace narrowmm::stages {

inline constexpr int kRouterLaneColumns = 4;  // what a lane loads of a row at once
inline constexpr int kRouterStepColumns = 32 * kRouterLaneColumns;
inline constexpr int kRouterExpertWarps = 2;  // of a block; its other warps take further tokens

inline constexpr int kValueRun = 8;  // neighbouring values that a thread handles at once
inline constexpr int kWarpRunColumns = 32 * kValueRun;

struct RouterParams {
  Matrix x;
  Matrix weights;
  Vector bias;
  Matrix logits;
  int32_t vector_steps;   // the first steps, in which every lane's columns exist and are aligned
  int32_t expert_blocks;  // blocks that share their tokens
};

// The gate's or the up projection's part of ActivateParams.
struct ActivationInput {
  Matrix sums;  // FP32, by row. Channel c is column first + c * step, where first < step <= 2.
  int32_t first = 0;
  int32_t step = 1;
  Matrix addend;  // by slot, as is `saved`
  Matrix saved;
};

struct ActivateParams {
  ActivationInput gate;  // has no sums without a gate
  ActivationInput up;
  Activation activation;
  PerBatch output_scale;
  Matrix out;  // has a row for each slot
  Matrix saved;
  const int32_t* slot_to_row = nullptr;
  const int32_t* row_batch = nullptr;
};

struct NarrowParams {
  Matrix in;   // FP32
  Matrix out;  // FP16
  RowSelection live;
  // Takes each row's scale. With slot_to_row it holds each slot's weight, which the scale
  // multiplies.
  float* scales = nullptr;
  const int32_t* slot_to_row = nullptr;
  LaunchOrder order = LaunchOrder::kReleaseFirst;
};

}  // namespace narrowmm::stages
