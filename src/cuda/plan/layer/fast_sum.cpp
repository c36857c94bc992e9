#include "cuda/plan/layer/fast_sum.h"

#include <algorithm>

#include "cuda/kernels/sum/finalize_params.h"
#include "cuda/plan/backend.h"

namespace narrowmm::cuda {
namespace {

using support::divide_up;

constexpr int kAddedColumns = 8;  // by one atomic
// Each addition rounds to BF16, and more would come near the layer's error bound.
constexpr int kMostAddedSlots = 16;
constexpr int64_t kBestSlabBytes = 4 << 20;
constexpr int64_t kMostSlabBytes = 12 << 20;

bool takes_atomics(const Matrix& out) {
  const auto address_bits = reinterpret_cast<intptr_t>(out.data) | out.row_stride_bytes;
  return out.format == Format::kBf16 && out.columns % kAddedColumns == 0 &&
         address_bits % 16 == 0 && out.row_stride_bytes <= kMostRowStrideBytes;
}

}  // namespace

bool sum_in_gemm(const Plan& plan, const MoeArgs& args, const Dispatch& dispatch,
                 const TileConfig& config, GemmLaunch& second) {
  if (!args.fast_sum || !plan.card().hopper || config.split != 1 || !takes_atomics(args.out) ||
      args.slots_per_token() > kMostAddedSlots) {
    return false;
  }
  // Every slab reads the whole intermediate again, which may take a quarter of the bytes saved.
  const int64_t out_row_bytes = 2 * args.out.columns;
  const int64_t bytes = row_bucket(args.x.rows) * out_row_bytes;
  const int64_t affordable =
      out_row_bytes / std::max<int64_t>(4 * second.tokens.row_stride_bytes, 1);
  const int64_t slabs =
      std::max<int64_t>(std::min(divide_up(bytes, kBestSlabBytes), affordable), 1);
  if (bytes > slabs * kMostSlabBytes) return false;
  second.slab_tiles =
      static_cast<int32_t>(divide_up(args.out.columns, slabs * GemmGeometry({}, config).channels));
  second.row_targets = dispatch.row_targets;
  second.out = args.out;
  return true;
}

void plan_clear(Plan& plan, const Matrix& out, stages::LaunchOrder order) {
  plan.add(support::stage_kernel("cuda/kernels/sum/clear.cuh", "clear_kernel", kAddedColumns),
           support::row_launch(plan, out.rows * 32), stages::ClearParams{out, order});
}

}  // namespace narrowmm::cuda
