// Plans the weighted sum of each token's rows.
#include <algorithm>

#include "cuda/kernels/sum/finalize_params.h"
#include "cuda/plan/backend.h"
#include "cuda/plan/steps/support.h"

namespace narrowmm::cuda {

using namespace stages;
using namespace support;

void plan_finalize(Plan& plan, const FinalizeArgs& args, double scratch_rows) {
  const Matrix& rows = args.rows;
  const int64_t steps = divide_up(args.out.columns, kFinalizeColumns);
  const bool vectors = is_aligned(rows.data) && rows.row_stride_bytes % 16 == 0 &&
                       steps * kFinalizeColumns <= rows.columns;
  // With many tokens, a warp uses the slots that it has loaded for several runs of columns.
  const bool many = row_bucket(args.out.rows) * steps > int64_t{plan.sms()} * 16 * kFinalizeThreads;
  const int runs = many ? 4 : 1;
  const int64_t segments = divide_up(args.out.columns, runs * kFinalizeWarpColumns);
  // Few tokens take one warp per block, to spread their loads over the SMs.
  const int64_t threads = args.out.rows * segments * 32;
  const int block_threads =
      threads <= int64_t{plan.sms()} * kFinalizeThreads ? 32 : kFinalizeThreads;
  // A few rows cost DRAM nothing, and most of very many have left L2 by now.
  constexpr double kLeastDiscardedBytes = 2e6;
  constexpr double kMostDiscardedBytes = 100e6;
  const double scratch_bytes = scratch_rows * static_cast<double>(rows.row_stride_bytes);
  const bool discards = plan.card().hopper && rows.row_stride_bytes % kCacheLineBytes == 0 &&
                        scratch_bytes > kLeastDiscardedBytes && scratch_bytes < kMostDiscardedBytes;
  plan.add(
      stage_kernel("cuda/kernels/sum/finalize.cuh", "finalize_kernel", rows.format, vectors, runs),
      {divide_up(threads, block_threads), block_threads},
      FinalizeParams{rows, args.out, args.slot_to_row, args.weights, args.slots_per_token,
                     static_cast<int32_t>(segments), !plan.empty(),
                     !plan.empty() && block_threads < kFinalizeThreads, discards});
}

void finalize(const Context& context, const FinalizeArgs& args) {
  Plan plan(context);
  plan_finalize(plan, args);
  plan.run();
}

}  // namespace narrowmm::cuda
