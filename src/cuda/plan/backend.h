// The CUDA backend, for arguments that have been checked and an output that is not empty.
#pragma once

#include "cuda/runtime/plan.h"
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

// Whether our kernels have FP8 arithmetic on this card.
inline bool uses_fp8(const Context& context) { return card_of(context).kernels_use_fp8(); }

void prepare_convert(const Context& context, const Matrix& in, const Matrix& out);

// Args is GemmArgs or MoeArgs, and its addresses may be slots. These walk the list of strategies.
template <class Args>
Plan plan_call(const Context& context, const Args& args);
template <class Args>
int64_t workspace_bytes(const Context& context, const Args& args);
template <class Args>
std::vector<std::string> list_configs(const Context& context, const Args& args);

inline constexpr std::string_view kDecodePrefix = "decode-";  // of the decode kernels' configs

// Default configs depend on a row count only through its bucket: the count itself up to 8, then
// four buckets per doubling. Returns the bucket's largest count.
int64_t row_bucket(int64_t rows);

}  // namespace narrowmm::cuda
