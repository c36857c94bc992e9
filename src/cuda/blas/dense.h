// Plain uniform GEMMs on cuBLASLt, with the same bits on every rerun.
//
// Both operands are row-major with no row map or phase, and every address and stride is a multiple
// of 16 bytes. `out` is FP32, BF16 or FP16. There is no activation, token, channel or output scale.
// A bias is one vector in out's type, of 16 bits. The pairs, x first:
//
//   bf16 x bf16, fp16 x fp16   out in the same type or FP32; batched too
//   fp8 x fp8                  batches share their global scales
//   fp8_row x fp8_row          Hopper, one batch; contiguous scales
//   fp8_group x fp8_block      Hopper, one batch; x.rows and n are multiples of 4.
//                              x's scales are transposed: row stride 1, column stride x.rows.
//                              The weights' have column stride 1, and as row stride their count
//                              rounded up to 4, so contiguous ones do when K is a multiple of 512.
#pragma once

#include "narrowmm/gemm.h"

namespace narrowmm::cuda {

// The above, and that cuBLASLt is there and has an algorithm. False under batch_invariant and on
// kOfflineDevice. Addresses count only by their alignment and presence. The answer is cached.
bool blas_supports(const Context& context, const GemmArgs& args);

// Zero if unsupported, and often otherwise.
int64_t blas_workspace_bytes(const Context& context, const GemmArgs& args);

// Throws std::invalid_argument with the reason if unsupported.
void blas_gemm(const Context& context, const GemmArgs& args, Workspace workspace);

}  // namespace narrowmm::cuda
