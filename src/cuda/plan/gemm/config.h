// The GEMM's tile configs: their names, which are valid, and which is best.
#pragma once

#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "cuda/kernels/gemm/variant.h"
#include "cuda/runtime/plan.h"

namespace narrowmm::cuda {

// What the choice of a config depends on. It holds no address.
struct GemmProblem {
  GemmKind kind;
  bool can_flip = false;
  int64_t batches = 1;
  int64_t channels = 0;
  int64_t chunks = 0;
  bool uniform = true;      // else only the device knows the rows, and these are expectations
  double rows = 0;          // of one batch if uniform, else of all
  double most_rows = 0;     // of one batch
  double live_batches = 1;  // that have rows
  double live_variance = 0;
  bool follows_gemm = false;  // in its call, so it can load weights while that one runs
  bool feeds_groups = false;  // its output is then quantised, as some tiles can do themselves
  bool may_add_rows = false;  // see GemmKind::adds_rows, which is decided after the config

  void expect_uniform(int64_t batch_rows);
  // Each of `tokens` goes to each batch with `chance`; the batches are `share` of all that exist.
  void expect_routed(int64_t tokens, double chance, double share = 1);

  double expected_weight_bytes() const;

  auto operator<=>(const GemmProblem&) const = default;
};

// "t64w2s1c2d4b1k1": tokens, warpgroups, slabs, chunks, depth in stages, blocks per SM, K split.
// A flipped one ends in "f", and a paired one in "p".
std::string config_name(const TileConfig& config);
// Throws unless `name` is a config that can run the problem.
TileConfig parse_config(std::string_view name, const Card& card, const GemmProblem& problem);

// Each listed config costs a tuner a compilation, so a list ends here.
inline constexpr size_t kMostListedConfigs = 16;

struct RankedConfig {
  TileConfig config;
  double microseconds;
};

// The valid configs that are worth trying, best first. There is always one with 8 tokens.
std::vector<RankedConfig> rank_configs(const Plan& plan, const GemmProblem& problem);

struct ChosenConfigs {
  std::vector<TileConfig> configs;
  double microseconds = 0;  // of them all
};
// The best configs for GEMMs that must share a token tile. Ranking takes far longer than the rest
// of a plan, so the answer is remembered.
const ChosenConfigs& choose_configs(const Plan& plan, const std::vector<GemmProblem>& problems);

}  // namespace narrowmm::cuda
