#include "ops/variants.h"

#include <algorithm>

#include "cuda/plan/backend.h"
#include "narrowmm/quantize.h"
#include "ops/checks.h"

namespace narrowmm::ops {
namespace {

alignas(256) char placeholder[256];

// Kernels tell only two kinds of row-major view apart: those whose address and strides are all
// multiples of 16 bytes, and the others.
Matrix placed(Matrix matrix, bool aligned) {
  constexpr int kAlignment = 16;
  constexpr int kWidestValueBytes = 4;
  matrix.data = placeholder + (aligned ? 0 : kWidestValueBytes);
  matrix.row_stride_bytes = (row_bytes(matrix) + kAlignment - 1) / kAlignment * kAlignment;
  matrix.batch_stride_bytes = matrix.rows * matrix.row_stride_bytes;
  return matrix;
}

// Each call with `view`, if it has one, placed both ways.
template <class Args>
std::vector<Args> vary(const std::vector<Args>& calls, Matrix Args::*view) {
  std::vector<Args> varied;
  for (const Args& call : calls) {
    if ((call.*view).columns == 0) {
      varied.push_back(call);
      continue;
    }
    for (const bool aligned : {true, false}) {
      varied.emplace_back(call).*view = placed(call.*view, aligned);
    }
  }
  return varied;
}

std::vector<MoeArgs> with_any_routing(const MoeArgs& args) {
  if (args.masked_rows != nullptr || args.last_stage == LastStage::kRouter) return {args};
  MoeArgs call = args;
  call.logits = {};
  call.choices = {};
  std::vector<MoeArgs> calls;
  if (args.routing.top_k <= args.placement.num_experts) {
    if (call.uses_router() && obstacle_to_router(call) == nullptr) calls.push_back(call);
    calls.push_back(call);
    calls.back().logits = describe(Format::kFp32, 1, args.x.rows, args.placement.num_experts);
  }
  call.choices = {placeholder, false, {placeholder}};
  calls.push_back(call);
  return calls;
}

}  // namespace

std::vector<int64_t> covering_row_counts(int64_t max_rows) {
  std::vector<int64_t> counts;
  for (int64_t first = 1; first <= max_rows; first = counts.back() + 1) {
    const int64_t last = std::min(cuda::row_bucket(first), max_rows);
    counts.push_back(first);
    if (last > first) counts.push_back(last);
  }
  return counts;
}

std::vector<MoeArgs> variants_of(const MoeArgs& args) {
  std::vector<MoeArgs> calls = vary(with_any_routing(args), &MoeArgs::logits);
  // The decode kernels refuse tokens that are not aligned.
  if (!args.options.config.starts_with(cuda::kDecodePrefix)) calls = vary(calls, &MoeArgs::x);
  // The sum's own kernel takes any view at run time. Without it, a GEMM writes `out`, and a forced
  // config may need that as it is.
  const bool sums =
      args.masked_rows == nullptr && args.last_stage == LastStage::kSum && !args.fast_sum;
  return sums || !args.options.config.empty() ? calls : vary(calls, &MoeArgs::out);
}

std::vector<GemmArgs> variants_of(const GemmArgs& args) {
  // A forced config may be another library's, which takes only the views that it was listed for.
  if (!args.options.config.empty()) return {args};
  return vary(vary(std::vector{args}, &GemmArgs::x), &GemmArgs::out);
}

}  // namespace narrowmm::ops
