#include "narrowmm/gemm.h"

#include <algorithm>

#include "core/limits.h"
#include "cpu/backend.h"
#include "cuda/plan/backend.h"
#include "cuda/plan/gemm/kernel_name.h"
#include "ops/checks.h"
#include "ops/options.h"
#include "ops/plans.h"
#include "ops/variants.h"
#include "tuning/backend.h"

namespace narrowmm {
namespace {

using namespace ops;

constexpr const char* kGemm = "gemm";

bool is_flat(BatchKind kind) { return kind == BatchKind::kRagged || kind == BatchKind::kTiles; }

// Refuses the fields that this kind of batch would ignore.
void check_batch_fields(const Batches& batches) {
  const BatchKind kind = batches.kind;
  check_range({kGemm, "the batch kind"}, static_cast<int>(kind), 0,
              static_cast<int>(BatchKind::kTiles));
  if (kind != BatchKind::kRagged &&
      (batches.row_alignment != 1 || batches.shared_x || batches.zero_spare_rows)) {
    refuse(kGemm,
           "row_alignment and shared_x have no effect here, expected row counts and a 2-D x");
  }
  if (batches.route != nullptr && (!is_flat(kind) || batches.shared_x)) {
    refuse(kGemm, "route has no effect here, expected rows, a 2-D x and no shared_x");
  }
  const int counts = int{batches.rows != nullptr} + int{batches.host_rows != nullptr};
  const int expected = kind == BatchKind::kMasked || kind == BatchKind::kRagged ? 1 : 0;
  if (counts != expected) {
    refuse(kGemm, "{} of rows and host_rows are given, expected {} for this batch kind", counts,
           expected);
  }
  if (kind == BatchKind::kTiles) {
    check_range({kGemm, "tile_rows"}, batches.tile_rows, 1, kMaxTileRows);
    check_range({kGemm, "max_tiles"}, batches.max_tiles, 0, kMaxRows / batches.tile_rows);
  }
}

void check_host_rows(const GemmArgs& args) {
  const Batches& batches = args.batches;
  const bool from_first_row = batches.kind == BatchKind::kMasked || batches.shared_x;
  const int64_t most = from_first_row ? args.x.rows : kMaxRows;
  const int64_t alignment = batches.row_alignment;
  int64_t first = 0;
  int64_t end = 0;
  for (int64_t batch = 0; batch < args.up.weights.batches; ++batch) {
    const int64_t count = batches.host_rows[batch];
    if (count < 0 || count > most) {
      refuse(kGemm, "rows[{}] is {}, expected 0 to {}", batch, count, most);
    }
    if (count != 0) end = first + count;
    first += (count + alignment - 1) / alignment * alignment;
  }
  if (batches.kind == BatchKind::kRagged && end > args.out.rows) {
    refuse(kGemm, "rows add up to {}, expected at most the {} that there are", end, args.out.rows);
  }
}

void check_shapes(const GemmArgs& args) {
  const Matrix& x = args.x;
  const Matrix& weights = args.up.weights;
  const Batches& batches = args.batches;
  if (x.columns != weights.columns) {
    refuse(kGemm, "x has shape {} and w {}, expected the same K: w is [..., N, K]", shape_of(x),
           shape_of(weights));
  }
  const bool flat = is_flat(batches.kind);
  const int64_t count = flat ? 1 : weights.batches;
  if (batches.kind != BatchKind::kUniform || x.batches != 1) {
    check_shape({kGemm, "x"}, x, count, x.rows, x.columns,
                flat ? "a single matrix" : "one matrix for each batch of w");
  }
  const bool gathers = batches.route != nullptr || batches.shared_x;
  check_shape({kGemm, "out"}, args.out, count, gathers ? args.out.rows : x.rows, weights.rows,
              "a column for each row of w");
  if (!is_empty(args.out) && weights.batches == 0) {
    refuse(kGemm, "w has no batches, expected at least one for the {} rows", args.out.rows);
  }
  if (!is_empty(args.out) && x.rows == 0) {
    refuse(kGemm, "x has no rows, expected at least one for the {} of out", args.out.rows);
  }
  if (batches.host_rows != nullptr) check_host_rows(args);
}

// Returns whether there is anything to do.
bool check_gemm(const Context& context, const GemmArgs& args) {
  check_context(kGemm, context);
  const Format tokens = args.x.format;
  check_values(kGemm, table_of(args));
  check_row_major({kGemm, "x"}, args.x);
  check_row_major({kGemm, "out"}, args.out);
  check_quantizable({kGemm, "out"}, args.out.format);
  check_projection({kGemm, "w"}, args.up, tokens);
  check_gate({kGemm, "w"}, args.gate, args.up, args.activation, tokens);
  check_token_phase(kGemm, args.x, args.up.weights);
  check_options(kGemm, context, args.options, tokens);
  if (is_empty(args.out) && args.up.weights.batches == 0) return false;
  check_batch_fields(args.batches);
  check_shapes(args);
  const bool no_tiles = args.batches.kind == BatchKind::kTiles && args.batches.max_tiles == 0;
  return !is_empty(args.out) && !no_tiles;
}

// The same, for a call that will run.
bool check_call(const Context& context, const GemmArgs& args, Workspace workspace) {
  check_runnable(kGemm, context);
  if (!check_gemm(context, args)) return false;
  check_memory(kGemm, table_of(args), workspace);
  if (args.batches.kind == BatchKind::kTiles) {
    check_pointer({kGemm, "tile_batch"}, args.batches.tile_batch, 4);
    check_pointer({kGemm, "tile_limit"}, args.batches.tile_limit, 4);
    check_pointer({kGemm, "live_tiles"}, args.batches.live_tiles, 4);
  }
  return true;
}

}  // namespace

cuda::Plan ops::plan_gemm(const Context& context, const GemmArgs& args, Workspace workspace) {
  return check_call(context, args, workspace) ? tuning::plan(context, args) : cuda::Plan(context);
}

int64_t gemm_workspace_bytes(const Context& context, const GemmArgs& args) {
  if (!check_gemm(context, args)) return 0;
  if (context.backend == Backend::kCpu) return cpu::gemm_workspace_bytes(context, args);
  int64_t bytes = 0;
  for (const GemmArgs& call : variants_of(args)) {
    bytes = std::max(bytes, cuda::workspace_bytes(context, call));
  }
  return bytes;
}

void gemm(const Context& context, const GemmArgs& args, Workspace workspace) {
  if (!check_call(context, args, workspace)) return;
  if (context.backend == Backend::kCuda) return tuning::run(context, args, workspace);
  check_workspace_size(kGemm, workspace, cpu::gemm_workspace_bytes(context, args));
  cpu::gemm(context, args, workspace);
}

void prepare_gemm(const Context& context, const GemmArgs& args) {
  if (check_gemm(context, args) && context.backend == Backend::kCuda) {
    tuning::prepare(context, variants_of(args));
  }
}

std::vector<std::string> gemm_configs(const Context& context, const GemmArgs& args) {
  if (!check_gemm(context, args)) return {};
  if (context.backend == Backend::kCpu) return {kCpuConfig};
  return cuda::list_configs(context, args);
}

int64_t gemm_grid_blocks(const Context& context, const GemmArgs& args) {
  if (!check_gemm(context, args) || context.backend == Backend::kCpu) return 0;
  const int64_t blocks = tuning::plan(context, args).blocks_of(cuda::kGemmHeader);
  if (blocks == 0) {
    refuse(kGemm,
           "this call goes to cuBLASLt, whose grid is unknown; expected a config of our own");
  }
  return blocks;
}

}  // namespace narrowmm
