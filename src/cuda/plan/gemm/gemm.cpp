// A lone GEMM: [convert weights] [prepare tokens] [schedule batches] GEMM [quantise the result].
#include <stdexcept>

#include "cuda/blas/dense.h"
#include "cuda/plan/backend.h"
#include "cuda/plan/gemm/launch.h"
#include "cuda/plan/steps/support.h"

namespace narrowmm::cuda {
namespace {

using support::divide_up;

constexpr std::string_view kBlasConfig = "cublaslt";
// With many rows the arithmetic is the limit, and cuBLASLt reaches it in the formats that it has.
// A single tile of rows against a long K is ours, because we split K. So is a block-scaled
// product whose 128 x 128 tiles would leave most SMs idle.
bool suits_blas(const Context& context, const GemmArgs& args) {
  const bool long_k = args.x.columns >= 2 * args.out.columns;
  const int64_t tiles = divide_up(args.out.rows, 128) * divide_up(args.out.columns, 128);
  const bool idles = args.x.format == Format::kFp8Group && 3 * tiles < card_of(context).sms;
  return args.out.rows > (long_k ? 128 : 64) && !idles && context.max_sms == 0;
}

bool uses_blas(const Context& context, const GemmArgs& args) {
  return args.options.config.empty() ? suits_blas(context, args) && blas_supports(context, args)
                                     : args.options.config == kBlasConfig;
}

// Plans everything that does not depend on the config.
GemmLaunch plan_operands(Plan& plan, const GemmArgs& args) {
  GemmLaunch launch;
  const Matrix& weights = args.up.weights;
  const Format element = mma_element(plan.card(), weights, args.x.format);
  launch.weights =
      plan_weights(plan, is_gated(args.activation.kind) ? &args.gate : nullptr, args.up, element);
  launch.activation = args.activation;
  launch.output_scale = args.output_scale;
  launch.fast_accum = args.options.fast_accum;
  launch.batch_invariant = args.options.batch_invariant;

  launch.tokens =
      plan_tokens(plan, args.x, {.element = element, .column_phase = weights.column_phase});
  launch.token_rows = args.x.rows;
  launch.token_vector = args.token_scale;
  launch.route_is_foreign = args.batches.route != nullptr || args.batches.shared_x;
  if (args.x.batches == 1) {
    launch.tokens.batch_stride_bytes = launch.tokens.scale_batch_stride = 0;
    launch.tokens.global_scale.stride = launch.token_vector.batch_stride = 0;
  }

  launch.out = args.out;
  if (formats::format_info(args.out.format).scale_bytes != 0) {
    launch.out =
        plan_matrix(plan, Format::kFp32, args.out.batches, args.out.rows, args.out.columns);
  } else if (args.out.format == Format::kFp8) {
    launch.out_global_scale = {1, args.out.global_scale, args.out.global_scale_stride};
  }
  return launch;
}

GemmProblem problem_of(const Plan& plan, const GemmLaunch& launch, const GemmArgs& args) {
  GemmProblem problem = problem_of(plan, launch);
  const BatchKind kind = args.batches.kind;
  if (kind == BatchKind::kUniform || kind == BatchKind::kMasked) problem.batches = args.out.batches;
  if (kind == BatchKind::kUniform) {
    problem.expect_uniform(args.out.rows);
  } else {
    problem.expect_routed(args.out.rows, kind == BatchKind::kMasked
                                             ? kMaskedFill
                                             : 1 / static_cast<double>(problem.batches));
  }
  return problem;
}

// Without `launch_gemm`, only takes the scratch. Returns the GEMM kernel's blocks.
int64_t plan_gemm(Plan& plan, const GemmArgs& args, bool launch_gemm = true) {
  GemmLaunch launch = plan_operands(plan, args);
  TileConfig config;
  if (launch_gemm) {
    const GemmProblem problem = problem_of(plan, launch, args);
    config = args.options.config.empty() ? choose_configs(plan, {problem})[0]
                                         : parse_config(args.options.config, plan.card(), problem);
  }
  if (args.batches.kind != BatchKind::kUniform) {
    const int64_t batches =
        args.batches.kind == BatchKind::kMasked ? args.out.batches : args.up.weights.batches;
    const BatchSchedule schedule =
        plan_batches(plan, args.batches, batches, launch.out, config.tokens);
    launch.tiles = schedule.tiles;
    launch.route = schedule.route;
  }
  const int64_t blocks = launch_gemm ? plan_gemm_launch(plan, launch, config) : 0;
  if (launch.out.format != args.out.format) {
    if (args.batches.zero_spare_rows) {  // they are in no tile, and have no batch's global scale
      Matrix unscaled = args.out;
      unscaled.global_scale = nullptr;
      plan_quantize_output(plan, launch.out, unscaled, {}, config.tokens);
    }
    plan_quantize_output(plan, launch.out, args.out, launch.tiles, config.tokens);
  }
  return blocks;
}

}  // namespace

bool uses_fp8(const Context& context) { return card_of(context).kernels_use_fp8(); }

int64_t gemm_workspace_bytes(const Context& context, const GemmArgs& args) {
  Plan plan(context);
  plan_gemm(plan, args, false);
  return std::max(plan.scratch_bytes(), blas_workspace_bytes(context, args));
}

void gemm(const Context& context, const GemmArgs& args, Workspace workspace) {
  if (uses_blas(context, args)) return blas_gemm(context, args, workspace);
  Plan plan(context, workspace);
  plan_gemm(plan, args);
  plan.run();
}

void prepare_gemm(const Context& context, const GemmArgs& args) {
  if (uses_blas(context, args)) return;
  std::vector<Plan> plans{Plan(context)};
  plan_gemm(plans[0], args);
  Plan::prepare(plans);
}

std::vector<std::string> gemm_configs(const Context& context, const GemmArgs& args) {
  Plan plan(context);
  std::vector<std::string> names;
  for (const RankedConfig& ranked :
       rank_configs(plan, problem_of(plan, plan_operands(plan, args), args))) {
    names.push_back(config_name(ranked.config));
    if (names.size() == kMostListedConfigs) break;
  }
  if (blas_supports(context, args)) {
    names.emplace(names.begin() + (suits_blas(context, args) ? 0 : 1), kBlasConfig);
  }
  return names;
}

int64_t gemm_grid_blocks(const Context& context, const GemmArgs& args) {
  if (uses_blas(context, args)) {
    throw std::invalid_argument(
        "gemm: this call goes to cuBLASLt, whose grid is unknown; "
        "expected a config of our own");
  }
  Plan plan(context);
  return plan_gemm(plan, args);
}

}  // namespace narrowmm::cuda
