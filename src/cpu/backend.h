// The CPU backend. Each function is the public one of the same name, for arguments that have
// been checked and an output that is not empty.
#pragma once

#include "narrowmm/moe.h"
#include "narrowmm/quantize.h"

namespace narrowmm::cpu {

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

}  // namespace narrowmm::cpu
