// A layer: [router], dispatch, first GEMM, [activate], [quantise], second GEMM, weighted sum.
#include <fmt/format.h>

#include <algorithm>
#include <stdexcept>

#include "cuda/plan/gemm/launch.h"
#include "cuda/plan/layer/fast_sum.h"
#include "cuda/plan/layer/open_activation.h"
#include "cuda/plan/layer/router.h"
#include "cuda/plan/steps/support.h"
#include "cuda/plan/strategy.h"
#include "numerics/between_stages.h"

namespace narrowmm::cuda {
namespace {

class LayerPlanner {
 public:
  // Plans all that does not depend on the configs.
  LayerPlanner(Plan& plan, const MoeArgs& args)
      : plan_(plan), args_(args), masked_(args.masked_rows != nullptr) {
    const Format tokens = args.act_format.value_or(args.x.format);
    const Format wide = formats::intermediate_format(tokens);
    const Format middle = args.act_format && !args.quantize_intermediate ? wide : tokens;
    describe_tokens(first_, input_, args.up, tokens, args.input_scale, args.x.format);
    if (input_.global_scale) input_.global_scale->stride = 0;
    describe_tokens(second_, intermediate_, args.down, middle, args.intermediate_scale, wide);

    // One calibrated scale makes the intermediate a plain cast, which an epilogue can do.
    const bool casts =
        args.intermediate_scale && intermediate_.element == middle && !args.opens_activation();
    const int64_t rows = masked_ ? args.x.rows : args.x.rows * args.slots_per_token();
    hidden_ = plan_matrix(plan, casts ? middle : wide, args.x.batches, rows, args.up.weights.rows);
    if (casts) first_.out_global_scale = *args.intermediate_scale;
    describe_first();
    describe_second(rows);
  }

  // Those of the first and the second GEMM, then that of the up projection if it runs apart.
  std::vector<GemmProblem> problems() const {
    std::vector<GemmProblem> problems{problem_of(plan_, first_), problem_of(plan_, second_)};
    if (const auto up = up_launch()) problems.push_back(problem_of(plan_, *up));
    for (GemmProblem& problem : problems) {
      problem.expect_routed(
          args_.x.rows,
          masked_ ? kMaskedFill : local_slots() / static_cast<double>(problem.batches),
          std::min(local_share(), 1.0));
    }
    problems[0].feeds_groups = feeds_groups();
    problems[1].follows_gemm = true;
    problems[1].may_add_rows = args_.fast_sum;
    return problems;
  }

  // Announcing rows takes longer than the end of a kernel does, which a short GEMM cannot repay.
  bool should_hand_over(const GemmProblem& first) const {
    constexpr double kLeastBytes = 64e6;
    constexpr double kLeastRows = 1024;
    return plan_.card().hopper && plan_.context().dependent_launch && !second_.weights.converted &&
           (first.expected_weight_bytes() > kLeastBytes || first.rows > kLeastRows);
  }

  std::vector<TileConfig> configs(const std::vector<GemmProblem>& problems) const {
    const std::string_view name = args_.options.config;
    if (name.empty()) return choose_configs(plan_, problems).configs;
    const size_t plus = name.find('+');
    if (plus != std::string_view::npos) {
      std::vector<TileConfig> configs;
      for (const GemmProblem& problem : problems) {
        const bool second = configs.size() == 1;
        configs.push_back(parse_config(second ? name.substr(plus + 1) : name.substr(0, plus),
                                       plan_.card(), problem));
      }
      if (configs[0].tokens == configs[1].tokens) return configs;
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
    const Matrix logits = args_.uses_router() ? plan_router(plan_, args_) : args_.logits;
    const Dispatch dispatch =
        masked_ ? plan_masked(token_tile) : plan_dispatch(plan_, args_, logits, input_, token_tile);
    first_.tokens = dispatch.tokens;
    first_.token_rows = args_.x.rows;
    first_.route = dispatch.row_to_token;
    first_.token_vector = args_.scale_on_input ? Vector{dispatch.row_weights} : args_.token_scale;
    first_.token_vector_follows_route = !args_.scale_on_input;
    if (!masked_) first_.token_vector.batch_stride = 0;
    first_.tiles = second_.tiles = dispatch.tiles;

    intermediate_.live = dispatch.live;
    const support::TokenJob between = support::make_token_job(plan_, hidden_, intermediate_);
    second_.tokens = between.operand;
    if (hidden_.format == intermediate_.format) {
      second_.tokens.global_scale = first_.out_global_scale;
    }
    second_.token_rows = hidden_.rows;
    return {dispatch, between};
  }

  void finish() {
    const std::vector<GemmProblem> problems = this->problems();
    const std::vector<TileConfig> configs = this->configs(problems);
    auto [dispatch, between] = plan_rows(configs[0].tokens);
    if (problems[0].feeds_groups && GemmGeometry(problems[0].kind, configs[0]).holds_groups) {
      first_.quantized_out = between.operand;
      between.quantize.reset();
    }
    const bool adds = sums() && sum_in_gemm(plan_, args_, dispatch, configs[1], second_);
    share_cache(adds);
    // Beside the sorting, when DRAM is idle; but not while `out` still holds the tokens.
    const bool clears_late = adds && args_.out.data == args_.x.data;
    if (adds && !clears_late) plan_clear(plan_, args_.out, stages::LaunchOrder::kWaitLast);
    const bool separated = open_ || between.needs_kernel() || clears_late;
    // A flipped tile has other rows than its unflipped namesake.
    first_.announces_rows =
        should_hand_over(problems[0]) && !separated && configs[0].flipped == configs[1].flipped;
    if (first_.announces_rows) second_.awaited_arrivals = announcements(first_, configs[0]);
    plan_gemm_launch(plan_, first_, configs[0]);
    if (const auto up = up_launch()) plan_gemm_launch(plan_, *up, configs[2]);
    if (open_) open_->plan_activation(plan_, dispatch);
    support::add_tokens(plan_, between, stages::LaunchOrder::kReleaseFirst);
    if (clears_late) plan_clear(plan_, args_.out, stages::LaunchOrder::kReleaseFirst);
    plan_gemm_launch(plan_, second_, configs[1]);

    if (sums() && !adds) {
      plan_finalize(plan_,
                    {second_.out, args_.slots_per_token(), dispatch.slot_to_row,
                     Vector{dispatch.slot_weights}, args_.out},
                    local_rows());
    } else if (second_.out.format != args_.out.format) {
      plan_narrow_slots(plan_, second_.out, dispatch, args_.out);
    }
  }

 private:
  bool sums() const { return !masked_ && args_.last_stage == LastStage::kSum; }

  double local_share() const { return masked_ ? 1 : support::local_share(args_.placement); }
  // Those that a token is expected to have.
  double local_slots() const {
    return args_.routing.top_k * local_share() + args_.placement.shared_experts;
  }

  double local_rows() const { return local_slots() * static_cast<double>(args_.x.rows); }

  // Tokens that several experts read are worth keeping in L2, and so are rows that mostly fit it.
  void share_cache(bool adds) {
    constexpr double kMostKeptBytes = 64e6;
    const double row_bytes = local_rows() * static_cast<double>(second_.out.row_stride_bytes);
    first_.spares_cache = !masked_ && local_slots() > 2;
    second_.spares_cache = adds || (first_.spares_cache && row_bytes < kMostKeptBytes);
  }

  // The GEMM takes tokens in `format`, which come in `given`.
  void describe_tokens(GemmLaunch& launch, TokenRecipe& recipe, const Projection& projection,
                       Format format, const std::optional<PerBatch>& scale, Format given) const {
    if (formats::format_info(format).is_quantized()) recipe.format = format;
    recipe.global_scale = scale;
    recipe.element = mma_element(plan_.card(), projection.weights, format);
    recipe.column_phase = projection.weights.column_phase;
    launch.tokens.element = recipe.element;
    launch.tokens.scale_kind = !recipe.format && given != format
                                   ? TokenScales::kPerRow
                                   : token_scales_of(format, given != format && !scale);
    launch.fast_accum = args_.options.fast_accum;
    launch.batch_invariant = args_.options.batch_invariant;
  }

  void describe_first() {
    first_.awaits_token_vector = args_.scale_on_input || args_.token_scale.data != nullptr;
    if (args_.opens_activation()) {
      open_.emplace(plan_, args_, hidden_, first_);
      return;
    }
    const Projection* gate = is_gated(args_.activation.kind) ? &args_.gate : nullptr;
    first_.weights = plan_weights(plan_, gate, args_.up, input_.element);
    first_.activation = args_.activation;
    first_.output_scale = args_.up_output_scale;
    first_.out = hidden_;
  }

  void describe_second(int64_t rows) {
    const Matrix& out = args_.out;
    const Format format =
        formats::expert_row_format(sums() && args_.act_format.has_value(), out.format);
    const bool direct = masked_ || (!sums() && format == out.format);
    second_.weights = plan_weights(plan_, nullptr, args_.down, intermediate_.element);
    second_.out = direct ? out : plan_matrix(plan_, format, 1, rows, out.columns);
    second_.output_scale = args_.down_output_scale;
    if (masked_) second_.output_scale.value *= args_.output_scale;
    second_.tiles_are_settled = true;
  }

  std::optional<GemmLaunch> up_launch() const {
    return open_ ? open_->up_launch(first_) : std::nullopt;
  }

  // Whether the intermediate is quantised in groups that a tile can hold whole.
  bool feeds_groups() const {
    return !open_ && second_.tokens.scale_kind == TokenScales::kPerGroup &&
           intermediate_.is_narrow() && intermediate_.column_phase == 0 &&
           hidden_.columns % formats::format_info(*intermediate_.format).group_size == 0;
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
  TokenRecipe input_;
  TokenRecipe intermediate_;
  Matrix hidden_;  // the activation's results
  std::optional<OpenActivation> open_;
  GemmLaunch first_;
  GemmLaunch second_;
};

// Each config of one GEMM is paired with the other's best for the same token tile.
std::vector<std::string> config_pairs(const Context& context, const MoeArgs& args) {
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

class Chain : public Strategy<MoeArgs> {
 public:
  bool owns(std::string_view config) const override { return config.starts_with('t'); }

  int64_t scratch_bytes(const Context& context, const MoeArgs& args) const override {
    Plan plan(context);
    if (args.last_stage == LastStage::kRouter) {
      plan_router(plan, args);
    } else {
      LayerPlanner(plan, args).plan_rows(kSmallestTokenTile);
    }
    return plan.scratch_bytes();
  }

  std::vector<std::string> configs(const Context& context, const MoeArgs& args) const override {
    return config_pairs(context, args);
  }

  double estimate(const Context& context, const MoeArgs& args) const override {
    constexpr double kDispatchAndSumMicroseconds = 4;  // at one token
    Plan plan(context);
    return choose_configs(plan, LayerPlanner(plan, args).problems()).microseconds +
           kDispatchAndSumMicroseconds;
  }

  Plan plan(const Context& context, const MoeArgs& args) const override {
    Plan plan(context);
    if (args.last_stage == LastStage::kRouter) {
      plan_router(plan, args);
      return plan;
    }
    LayerPlanner(plan, args).finish();
    return plan;
  }
};

}  // namespace

const Strategy<MoeArgs>& chained_layer() {
  static const Chain strategy;
  return strategy;
}

}  // namespace narrowmm::cuda
