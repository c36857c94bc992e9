// The CUDA backend. Each function is the public one of the same name, for arguments that have
// been checked and an output that is not empty.
#pragma once

#include "narrowmm/moe.h"
#include "narrowmm/quantize.h"

namespace narrowmm::cuda {

void quantize(const Context& context, const Matrix& in, const Matrix& out,
              const QuantizeOptions& options);
void dequantize(const Context& context, const Matrix& in, const Matrix& out);
void convert(const Context& context, const Matrix& in, const Matrix& out);
// Whether these MXFP4 weights, in any layout, are exact in Layout::kPacked8.
bool fits_packed8(const Context& context, const Matrix& weights);

void route(const Context& context, const Routing& routing, const Matrix& logits, int32_t* ids,
           float* weights);
int64_t sort_workspace_bytes(const Context& context, const SortArgs& args);
void sort_slots(const Context& context, const SortArgs& args, Workspace workspace);
void finalize(const Context& context, const FinalizeArgs& args);

int64_t gemm_workspace_bytes(const Context& context, const GemmArgs& args);
void gemm(const Context& context, const GemmArgs& args, Workspace workspace);
int64_t moe_workspace_bytes(const Context& context, const MoeArgs& args);
void moe(const Context& context, const MoeArgs& args, Workspace workspace);

// Whether our kernels have FP8 arithmetic on this card.
bool uses_fp8(const Context& context);

void prepare_convert(const Context& context, const Matrix& in, const Matrix& out);
void prepare_gemm(const Context& context, const GemmArgs& args);
std::vector<std::string> gemm_configs(const Context& context, const GemmArgs& args);
int64_t gemm_grid_blocks(const Context& context, const GemmArgs& args);
// For exactly x.rows tokens, in each of `calls`.
void prepare_moe(const Context& context, const std::vector<MoeArgs>& calls);
std::vector<std::string> moe_configs(const Context& context, const MoeArgs& args);

// Default configs depend on a row count only through its bucket: the count itself up to 8, then
// four buckets per doubling. Returns the bucket's largest count.
int64_t row_bucket(int64_t rows);

}  // namespace narrowmm::cuda
