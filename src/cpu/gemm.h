// The GEMM as the layer calls it.
#pragma once

#include "narrowmm/gemm.h"

namespace narrowmm::cpu {

// gemm() into FP32, BF16 or FP16. `row_weights` is null, or one more token scale for each row of a
// single output matrix.
void gemm_to_plain(const GemmArgs& args, const float* row_weights = nullptr);

}  // namespace narrowmm::cpu
