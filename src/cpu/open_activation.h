// A layer's first GEMM with the activation apart, for addends and for what the caller saves.
#pragma once

#include "narrowmm/moe.h"

namespace narrowmm::cpu {

// gemm_to_plain(first, row_weights) by way of two FP32 matrices. Expert b's rows end at
// row_ends[b].
void run_open_activation(const MoeArgs& args, const GemmArgs& first, const float* row_weights,
                         const SortedSlots& sorted, const int32_t* row_ends,
                         const Matrix& gate_sums, const Matrix& up_sums);

}  // namespace narrowmm::cpu
