// A GEMM, and the questions about one.
#include "core/error.h"
#include "ops/buckets.h"
#include "ops/plans.h"
#include "torch/function.h"

namespace narrowmm::pytorch {
namespace {

// GemmArgs, and the memory that they point to.
struct Gemm {
  GemmArgs args;
  std::vector<int32_t> host_rows;
};

BatchKind batch_kind_of(const Call& call) {
  if (call.has("tile_batch")) return BatchKind::kTiles;
  if (!call.has("rows") && !call.has("host_rows")) return BatchKind::kUniform;
  return call.tensor("x").dims() > 2 ? BatchKind::kMasked : BatchKind::kRagged;
}

Gemm read_gemm(Call& call) {
  Gemm gemm;
  GemmArgs& args = gemm.args;
  Batches& batches = args.batches;
  call.require({"x", "w"});
  call.read_context();
  call.read_workspace();
  batches.kind = batch_kind_of(call);
  batches.zero_spare_rows = batches.kind == BatchKind::kRagged;
  if (batches.kind == BatchKind::kTiles) {
    batches.max_tiles =
        static_cast<int32_t>(std::min<int64_t>(call.tensor("tile_batch").numel(), INT32_MAX));
  }
  ops::walk_sizes(args, call);
  const int64_t count = args.up.weights.batches;
  const bool dense = batches.kind == BatchKind::kUniform && count == 1;
  call.finish_out(args.out, dense ? Leading::kRows : Leading::kBatches, args.up.weights.rows);
  call.read_out_global_scale(args.out, count);
  ops::walk_options(args, call);

  // An empty tensor has no address, yet an empty route still decides the output's rows.
  static constexpr int32_t kNoRow = -1;
  if (call.has("route") && args.out.rows == 0) batches.route = &kNoRow;
  call.counts("host_rows", gemm.host_rows);
  if (call.has("host_rows") && std::ssize(gemm.host_rows) != count) {
    refuse(call.function, "rows has {} counts, expected {}, one for each batch of w",
           gemm.host_rows.size(), count);
  }
  if (call.has("host_rows")) batches.host_rows = gemm.host_rows.data();
  return gemm;
}

// The query checks the call before anything is allocated for it.
void run_gemm(Call& call) {
  Call dry = call.planning();
  const int64_t bytes = gemm_workspace_bytes(dry.context(), read_gemm(dry).args);
  const Gemm problem = read_gemm(call);
  gemm(call.context(), problem.args, call.workspace(bytes));
}

cuda::Plan plan_gemm(Call& call) {
  const Gemm problem = read_gemm(call);
  return ops::plan_gemm(call.context(), problem.args, call.workspace());
}

std::string prepare(Call& call) {
  prepare_gemm(call.context(), read_gemm(call).args);
  return "null";
}

std::string prepare_fewer(Call& call) {
  Gemm problem = read_gemm(call);
  for (const int64_t rows : ops::covering_row_counts(problem.args.x.rows)) {
    problem.args.x.rows = problem.args.out.rows = rows;
    prepare_gemm(call.context(), problem.args);
  }
  return "null";
}

// With no rows, a query checks its arguments and asks no backend.
std::string check(Call& call) {
  Gemm problem = read_gemm(call);
  problem.args.x.rows = problem.args.out.rows = 0;
  return std::to_string(gemm_workspace_bytes(call.context(), problem.args));
}

template <int64_t (*kQuery)(const Context&, const GemmArgs&)>
std::string count(Call& call) {
  return std::to_string(kQuery(call.context(), read_gemm(call).args));
}

std::string configs(Call& call) {
  return json_strings(gemm_configs(call.context(), read_gemm(call).args));
}

const Function kFunctions[] = {
    {"gemm", "gemm", run_gemm, only<read_gemm>, plan_gemm},
    {"check_gemm", "gemm", check, only<read_gemm>},
    {"prepare_gemm", "gemm", prepare, only<read_gemm>},
    {"prepare_gemm_or_fewer_rows", "gemm", prepare_fewer, only<read_gemm>},
    {"gemm_configs", "gemm", configs, only<read_gemm>},
    {"gemm_workspace_bytes", "gemm", count<gemm_workspace_bytes>, only<read_gemm>},
    {"gemm_grid_blocks", "gemm", count<gemm_grid_blocks>, only<read_gemm>},
};

}  // namespace
}  // namespace narrowmm::pytorch
