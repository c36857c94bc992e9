// A GEMM, and the questions about one.
#include "ops/plans.h"
#include "ops/variants.h"
#include "torch/function.h"
#include "torch/sizes.h"

namespace narrowmm::pytorch {
namespace {

BatchKind batch_kind_of(const Call& call) {
  if (call.has("tile_batch")) return BatchKind::kTiles;
  if (!call.has("rows") && !call.has("host_rows")) return BatchKind::kUniform;
  return call.tensor("x").dims() > 2 ? BatchKind::kMasked : BatchKind::kRagged;
}

GemmArgs read_gemm(Call& call) {
  GemmArgs args;
  Batches& batches = args.batches;
  call.require({"x", "w"});
  call.read_context();
  call.read_workspace();
  batches.kind = batch_kind_of(call);
  batches.zero_spare_rows = batches.kind == BatchKind::kRagged;
  if (call.has("tile_batch")) batches.max_tiles = narrowed(call.tensor("tile_batch").numel());
  ops::walk_sizes(args, call);
  const int64_t count = args.up.weights.batches;
  const bool dense = batches.kind == BatchKind::kUniform && count == 1;
  call.finish_out(args.out, dense ? Leading::kRows : Leading::kBatches, args.up.weights.rows);
  call.read_out_global_scale(args.out, count);
  ops::walk_options(args, call);

  // An empty tensor has no address, yet an empty route still decides the output's rows.
  static constexpr int32_t kNoRow = -1;
  if (call.has("route") && args.out.rows == 0) batches.route = &kNoRow;
  const std::span<const int32_t> host_rows = call.counts("host_rows");
  if (call.has("host_rows") && std::ssize(host_rows) != count) {
    refuse(call.function, "rows has {} counts, expected {}, one for each batch of w",
           host_rows.size(), count);
  }
  batches.host_rows = host_rows.data();
  return args;
}

void prepare_fewer(const Context& context, GemmArgs args) {
  for (const int64_t rows : ops::covering_row_counts(args.x.rows)) {
    args.x.rows = args.out.rows = rows;
    prepare_gemm(context, args);
  }
}

// With no rows, a query checks its arguments and asks no backend.
int64_t check(const Context& context, GemmArgs args) {
  args.x.rows = args.out.rows = 0;
  return gemm_workspace_bytes(context, args);
}

const Functions kFunctions = {
    planned_runner("gemm", read_gemm, gemm, gemm_workspace_bytes, ops::plan_gemm),
    question("check_gemm", "gemm", read_gemm, check),
    question("prepare_gemm", "gemm", read_gemm, prepare_gemm),
    question("prepare_gemm_or_fewer_rows", "gemm", read_gemm, prepare_fewer),
    question("gemm_configs", "gemm", read_gemm, gemm_configs),
    question("gemm_workspace_bytes", "gemm", read_gemm, gemm_workspace_bytes),
    question("gemm_grid_blocks", "gemm", read_gemm, gemm_grid_blocks),
};

}  // namespace
}  // namespace narrowmm::pytorch
