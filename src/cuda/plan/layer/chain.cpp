// A layer: dispatch, first GEMM, [quantise], second GEMM, weighted sum.
#include <fmt/format.h>

#include <algorithm>
#include <stdexcept>

#include "cuda/plan/backend.h"
#include "cuda/plan/gemm/launch.h"
#include "cuda/plan/steps/support.h"

namespace narrowmm::cuda {
namespace {

class LayerPlanner {
 public:
  // Plans all that does not depend on the configs.
  LayerPlanner(Plan& plan, const MoeArgs& args)
      : plan_(plan), args_(args), masked_(args.masked_rows != nullptr) {
    const bool quantized_x = formats::format_info(args.x.format).is_quantized();
    const Format format = quantized_x ? args.x.format : args.act_format.value_or(args.x.format);
    const bool quantized = formats::format_info(format).is_quantized();
    const auto prepare = [&](GemmLaunch& launch, TokenRecipe& recipe, const Projection* gate,
                             const Projection& up, const std::optional<PerBatch>& scale,
                             bool measured) {
      if (quantized) recipe.format = format;
      recipe.global_scale = scale;
      recipe.element = mma_element(plan.card(), up.weights, format);
      recipe.column_phase = up.weights.column_phase;
      launch.weights = plan_weights(plan, gate, up, recipe.element);
      launch.tokens.element = recipe.element;
      launch.tokens.scale_kind = token_scales_of(format, measured && !scale);
      launch.fast_accum = args.options.fast_accum;
      launch.batch_invariant = args.options.batch_invariant;
    };
    prepare(first_, input_, is_gated(args.activation.kind) ? &args.gate : nullptr, args.up,
            args.input_scale, !quantized_x);
    if (input_.global_scale) input_.global_scale->stride = 0;
    prepare(second_, intermediate_, nullptr, args.down, args.intermediate_scale, true);

    // A calibrated FP8 intermediate is a plain cast, which the first GEMM's epilogue can do.
    casts_intermediate_ =
        format == Format::kFp8 && args.intermediate_scale && intermediate_.element == Format::kFp8;
    const Format wide = args.x.format == Format::kFp16 ? Format::kFp16 : Format::kBf16;
    const int64_t rows = masked_ ? args.x.rows : args.x.rows * slots_per_token();
    first_.out = plan_matrix(plan, casts_intermediate_ ? Format::kFp8 : wide, args.x.batches, rows,
                             args.up.weights.rows);
    if (casts_intermediate_) first_.out_global_scale = *args.intermediate_scale;
    first_.awaits_token_vector = args.scale_on_input;
    first_.activation = args.activation;
    first_.output_scale = args.up_output_scale;
    second_.out =
        masked_ ? args.out : plan_matrix(plan, args.out.format, 1, rows, args.out.columns);
    second_.output_scale = args.down_output_scale;
    second_.tiles_are_settled = true;
  }

  std::vector<GemmProblem> problems() const {
    const Placement& placement = args_.placement;
    const double share = masked_ ? 1 : 1.0 * placement.local_experts / placement.num_experts;
    const double local_slots = args_.routing.top_k * share + placement.shared_experts;
    std::vector<GemmProblem> problems{problem_of(plan_, first_), problem_of(plan_, second_)};
    for (GemmProblem& problem : problems) {
      problem.expect_routed(
          args_.x.rows, masked_ ? kMaskedFill : local_slots / static_cast<double>(problem.batches),
          std::min(share, 1.0));
    }
    problems[0].feeds_groups = feeds_groups();
    problems[1].follows_gemm = true;
    return problems;
  }

  // Announcing rows takes longer than the end of a kernel does, which a short GEMM cannot repay.
  bool should_hand_over(const GemmProblem& first) const {
    constexpr double kLeastBytes = 64e6;
    constexpr double kLeastRows = 1024;
    return plan_.card().hopper && plan_.context().dependent_launch && !second_.weights.converted &&
           (first.expected_weight_bytes() > kLeastBytes || first.rows > kLeastRows);
  }

  std::vector<TileConfig> configs(const std::vector<GemmProblem>& both) const {
    const std::string_view name = args_.options.config;
    if (name.empty()) return choose_configs(plan_, both);
    const size_t plus = name.find('+');
    if (plus != std::string_view::npos) {
      const TileConfig first = parse_config(name.substr(0, plus), plan_.card(), both[0]);
      const TileConfig second = parse_config(name.substr(plus + 1), plan_.card(), both[1]);
      if (first.tokens == second.tokens) return {first, second};
    }
    throw std::invalid_argument(fmt::format(
        "moe: config is \"{}\", expected two configs with one token tile, joined by +", name));
  }

  struct Rows {
    Dispatch dispatch;
    support::TokenJob between;  // makes the second GEMM's tokens
  };

  // Plans the dispatch and takes the rest of the scratch, whose size no token tile changes.
  Rows plan_rows(int token_tile) {
    const Dispatch dispatch =
        masked_ ? plan_masked(token_tile) : plan_dispatch(plan_, args_, input_, token_tile);
    first_.tokens = dispatch.tokens;
    first_.token_rows = args_.x.rows;
    first_.route = dispatch.row_to_token;
    first_.token_vector = {dispatch.row_weights};
    first_.token_vector_follows_route = false;
    first_.tiles = second_.tiles = dispatch.tiles;

    intermediate_.live = dispatch.live;
    const support::TokenJob between =
        support::make_token_job(plan_, first_.out, intermediate_, false);
    second_.tokens = between.operand;
    if (casts_intermediate_) second_.tokens.global_scale = *args_.intermediate_scale;
    second_.token_rows = first_.out.rows;
    return {dispatch, between};
  }

  void finish(const std::vector<TileConfig>& configs, bool hands_over) {
    auto [dispatch, between] = plan_rows(configs[0].tokens);
    if (configs[0].flipped && feeds_groups()) {
      first_.quantized_out = between.operand;
      between.quantize.reset();
    }
    // A flipped tile has other rows than its unflipped namesake.
    first_.announces_rows = hands_over && !between.quantize && !between.copy &&
                            configs[0].flipped == configs[1].flipped;
    if (first_.announces_rows) second_.awaited_arrivals = announcements(first_, configs[0]);
    plan_gemm_launch(plan_, first_, configs[0]);
    support::add_tokens(plan_, between, stages::LaunchOrder::kReleaseFirst);
    plan_gemm_launch(plan_, second_, configs[1]);

    if (masked_) return;
    plan_finalize(plan_, {.rows = second_.out,
                          .slots_per_token = slots_per_token(),
                          .slot_to_row = dispatch.slot_to_row,
                          .weights = {args_.scale_on_input ? nullptr : dispatch.slot_weights},
                          .out = args_.out});
  }

 private:
  int32_t slots_per_token() const { return args_.routing.top_k + args_.placement.shared_experts; }

  // Whether the intermediate is quantised in groups that a flipped tile holds whole.
  bool feeds_groups() const {
    return intermediate_.format == Format::kFp8Group && intermediate_.element == Format::kFp8 &&
           intermediate_.column_phase == 0 &&
           first_.out.columns % formats::Fp8Group::kGroupSize == 0;
  }

  Dispatch plan_masked(int token_tile) {
    Dispatch dispatch;
    dispatch.live.per_batch = input_.live.per_batch = args_.masked_rows;
    dispatch.tokens = plan_tokens(plan_, args_.x, input_);
    const Batches batches{.kind = BatchKind::kMasked, .rows = args_.masked_rows};
    dispatch.tiles = plan_batches(plan_, batches, args_.x.batches, first_.out, token_tile).tiles;
    return dispatch;
  }

  Plan& plan_;
  const MoeArgs& args_;
  bool masked_;
  bool casts_intermediate_ = false;
  TokenRecipe input_;
  TokenRecipe intermediate_;
  GemmLaunch first_;
  GemmLaunch second_;
};

void plan_moe(Plan& plan, const MoeArgs& args) {
  LayerPlanner planner(plan, args);
  const std::vector<GemmProblem> problems = planner.problems();
  planner.finish(planner.configs(problems), planner.should_hand_over(problems[0]));
}

}  // namespace

int64_t moe_workspace_bytes(const Context& context, const MoeArgs& args) {
  Plan plan(context);
  LayerPlanner(plan, args).plan_rows(kSmallestTokenTile);
  return plan.scratch_bytes();
}

void moe(const Context& context, const MoeArgs& args, Workspace workspace) {
  Plan plan(context, workspace);
  plan_moe(plan, args);
  plan.run();
}

void prepare_moe(const Context& context, const std::vector<MoeArgs>& calls) {
  std::vector<Plan> plans;
  for (const MoeArgs& args : calls) plan_moe(plans.emplace_back(context), args);
  Plan::prepare(plans);
}

// Each config of one GEMM is paired with the other's best for the same token tile.
std::vector<std::string> moe_configs(const Context& context, const MoeArgs& args) {
  Plan plan(context);
  const std::vector<GemmProblem> problems = LayerPlanner(plan, args).problems();
  const std::vector<RankedConfig> firsts = rank_configs(plan, problems[0]);
  const std::vector<RankedConfig> seconds = rank_configs(plan, problems[1]);
  const auto best_with = [](const std::vector<RankedConfig>& ranked, int tokens) {
    return std::ranges::find(ranked, tokens, [](const RankedConfig& r) { return r.config.tokens; });
  };
  std::vector<std::pair<double, std::string>> pairs;
  for (auto first = firsts.begin(); first != firsts.end(); ++first) {
    const int tokens = first->config.tokens;
    for (auto second = seconds.begin(); second != seconds.end(); ++second) {
      if (second->config.tokens != tokens ||
          (first != best_with(firsts, tokens) && second != best_with(seconds, tokens))) {
        continue;
      }
      pairs.emplace_back(first->microseconds + second->microseconds,
                         config_name(first->config) + "+" + config_name(second->config));
    }
  }
  std::ranges::stable_sort(pairs, {}, &std::pair<double, std::string>::first);
  pairs.resize(std::min(pairs.size(), 2 * kMostListedConfigs));
  std::vector<std::string> names;
  names.reserve(pairs.size());
  for (auto& pair : pairs) names.push_back(std::move(pair.second));
  return names;
}

}  // namespace narrowmm::cuda
