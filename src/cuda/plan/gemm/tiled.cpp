// A GEMM on our own kernel:
//
//   [convert weights] [prepare tokens] [schedule batches] GEMM [quantise the result]
#include "cuda/plan/gemm/launch.h"
#include "cuda/plan/steps/support.h"
#include "cuda/plan/strategy.h"

namespace narrowmm::cuda {
namespace {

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
  } else if (args.out.format == formats::kE4m3Element) {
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

// Without `launch_gemm`, only takes the scratch.
Plan plan_gemm(const Context& context, const GemmArgs& args, bool launch_gemm) {
  Plan plan(context);
  GemmLaunch launch = plan_operands(plan, args);
  TileConfig config;
  if (launch_gemm) {
    const GemmProblem problem = problem_of(plan, launch, args);
    config = args.options.config.empty() ? choose_configs(plan, {problem}).configs[0]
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
  if (launch_gemm) plan_gemm_launch(plan, launch, config);
  if (launch.out.format != args.out.format) {
    if (args.batches.zero_spare_rows) {  // they are in no tile, and have no batch's global scale
      Matrix unscaled = args.out;
      unscaled.global_scale = nullptr;
      plan_quantize_output(plan, launch.out, unscaled, {}, config.tokens);
    }
    plan_quantize_output(plan, launch.out, args.out, launch.tiles, config.tokens);
  }
  return plan;
}

class Tiled : public Strategy<GemmArgs> {
 public:
  bool owns(std::string_view config) const override { return config.starts_with('t'); }

  int64_t scratch_bytes(const Context& context, const GemmArgs& args) const override {
    return plan_gemm(context, args, false).scratch_bytes();
  }

  std::vector<std::string> configs(const Context& context, const GemmArgs& args) const override {
    Plan plan(context);
    std::vector<std::string> names;
    for (const RankedConfig& ranked :
         rank_configs(plan, problem_of(plan, plan_operands(plan, args), args))) {
      names.push_back(config_name(ranked.config));
      if (names.size() == kMostListedConfigs) break;
    }
    return names;
  }

  double estimate(const Context& context, const GemmArgs& args) const override {
    Plan plan(context);
    return choose_configs(plan, {problem_of(plan, plan_operands(plan, args), args)}).microseconds;
  }

  Plan plan(const Context& context, const GemmArgs& args) const override {
    return plan_gemm(context, args, true);
  }
};

}  // namespace

const Strategy<GemmArgs>& tiled_gemm() {
  static const Tiled strategy;
  return strategy;
}

}  // namespace narrowmm::cuda
