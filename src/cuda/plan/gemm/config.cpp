#include "cuda/plan/gemm/config.h"

#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <charconv>
#include <cmath>
#include <map>
#include <mutex>
#include <stdexcept>
#include <tuple>

#include "cuda/plan/backend.h"
#include "cuda/plan/gemm/config_candidates.h"
#include "cuda/plan/gemm/config_cost.h"

namespace narrowmm::cuda {
namespace {

constexpr int kReservedSharedBytes = 1024;  // per block, by the driver
constexpr int kMostStages = 16;

bool is_among(int value, std::initializer_list<int> values) {
  return std::ranges::find(values, value) != values.end();
}

bool is_flipped_tile(const TileConfig& c) {
  if (c.cluster_blocks() != 1 || c.warpgroups > 2) return false;
  if (c.slabs == 1) return c.tokens == c.warpgroups * kFlippedWarpgroupTokens;
  return is_among(c.tokens, {128, 144, 152}) && c.warpgroups == 2 && c.chunks == 1 &&
         c.blocks_per_sm == 1;
}

const char* fault_of_pair(const TileConfig& config, const GemmGeometry& geometry,
                          const GemmProblem& problem) {
  if (config.split != 1 || config.blocks_per_sm != 1) return "there is no such paired tile";
  if (problem.may_add_rows) return "a pair cannot add up the rows, as fast_sum asks";
  if (problem.kind.source != WeightSource::kStrided || problem.kind.regroups_rows)
    return "only dense weights that are not packed or shuffled can be shared by a pair";
  const bool is_even = (problem.channels - 1) / geometry.channels % 2 == 1;
  return is_even ? nullptr : "a pair needs an even number of channel tiles";
}

// Null if the config is valid.
const char* fault_of(const TileConfig& config, const Card& card, const GemmProblem& problem) {
  if (std::ranges::find(kTokenTiles, config.tokens) == kTokenTiles.end() ||
      !is_among(config.warpgroups, {1, 2, 3, 4}) || !is_among(config.slabs, {1, 2}) ||
      !is_among(config.chunks, {1, 2, 4}) || !is_among(config.blocks_per_sm, {1, 2, 3, 4}) ||
      !is_among(config.split, {1, 2, 3, 4, 6, 8}) || config.stages < 2 ||
      config.stages > kMostStages) {
    return "there is no such tile";
  }
  if (config.flipped) {
    if (!is_flipped_tile(config)) return "there is no such flipped tile";
    if (!problem.can_flip) return "only plain fp8_block by fp8_group on Hopper can be flipped";
    if (config.slabs == 1 && (!problem.uniform || is_gated(problem.kind.activation) ||
                              problem.kind.group_size != kFlippedBlockRows)) {
      return "only a dense GEMM with blocks of 128 and no gate can be flipped in one slab";
    }
  }
  const GemmGeometry geometry(problem.kind, config);
  if (geometry.needed_registers > geometry.math_registers) return "it needs too many registers";
  if (geometry.shared_bytes > card.block_shared_bytes ||
      (geometry.shared_bytes + kReservedSharedBytes) * config.blocks_per_sm >
          card.sm_shared_bytes) {
    return "it needs too much shared memory";
  }
  if (config.cluster_blocks() == 1) return nullptr;
  if (!card.hopper) return "this card has no clusters";
  if (config.cluster_blocks() > card.cluster_blocks) return "this context has no clusters so large";
  if (config.paired) return fault_of_pair(config, geometry, problem);
  if (problem.kind.batch_invariant)
    return "splitting K changes the order of sums under batch_invariant";
  if (config.split * config.chunks > problem.chunks) return "K is too short to split so";
  if (geometry.rows * config.tokens * 4 > geometry.staging_at) return "its sums outgrow its stages";
  return nullptr;
}

// As many stages as fit `shared_bytes` of each SM.
TileConfig with_stages(TileConfig config, const GemmKind& kind, int shared_bytes) {
  config.stages = 0;
  const int fixed_bytes = GemmGeometry(kind, config).shared_bytes;
  config.stages = 1;
  const int stage_bytes = GemmGeometry(kind, config).shared_bytes - fixed_bytes;
  const int room = shared_bytes / config.blocks_per_sm - kReservedSharedBytes - fixed_bytes;
  config.stages = std::min(room / stage_bytes, kMostStages);
  return config;
}

ChosenConfigs best_together(const Plan& plan, const std::vector<GemmProblem>& problems) {
  std::map<int, ChosenConfigs> by_tokens;
  for (size_t i = 0; i < problems.size(); ++i) {
    for (const RankedConfig& ranked : rank_configs(plan, problems[i])) {
      ChosenConfigs& choice = by_tokens[ranked.config.tokens];
      if (choice.configs.size() != i) continue;
      choice.configs.push_back(ranked.config);
      choice.microseconds += ranked.microseconds;
    }
  }
  const ChosenConfigs* best = &by_tokens.at(kTokenTiles[0]);
  for (const auto& [tokens, choice] : by_tokens) {
    if (choice.configs.size() == problems.size() && choice.microseconds < best->microseconds) {
      best = &choice;
    }
  }
  return *best;
}

}  // namespace

void GemmProblem::expect_uniform(int64_t batch_rows) {
  uniform = true;
  rows = most_rows = static_cast<double>(row_bucket(batch_rows));
  live_batches = static_cast<double>(batches);
}

void GemmProblem::expect_routed(int64_t tokens, double chance, double share) {
  uniform = false;
  most_rows = static_cast<double>(row_bucket(tokens));
  rows = most_rows * chance * static_cast<double>(batches);
  const double idle = std::pow(1 - std::min(chance, 1.0), most_rows);
  live_batches = static_cast<double>(batches) * (1 - idle);
  // Where all the experts are here, a token that misses one hits another.
  live_variance = live_batches * idle * (1 - share * (tokens == 1 ? 1 : idle));
}

double GemmProblem::expected_weight_bytes() const {
  const GemmGeometry geometry(kind, {.chunks = 2});  // which may share their scales
  return live_batches * static_cast<double>(channels * chunks) * geometry.weight_stage_bytes /
         (2 * geometry.channels);
}

std::string config_name(const TileConfig& c) {
  return fmt::format("t{}w{}s{}c{}d{}b{}k{}{}{}", c.tokens, c.warpgroups, c.slabs, c.chunks,
                     c.stages, c.blocks_per_sm, c.split, c.flipped ? "f" : "", c.paired ? "p" : "");
}

TileConfig parse_config(std::string_view name, const Card& card, const GemmProblem& problem) {
  TileConfig c;
  const char* at = name.data();
  const char* end = at + name.size();
  for (int* field :
       {&c.tokens, &c.warpgroups, &c.slabs, &c.chunks, &c.stages, &c.blocks_per_sm, &c.split}) {
    if (at != end) at = std::from_chars(at + 1, end, *field).ptr;
  }
  c.flipped = name.ends_with('f');
  c.paired = name.ends_with('p');
  const char* fault =
      config_name(c) == name ? fault_of(c, card, problem) : "that is no config's name";
  if (fault != nullptr) {
    throw std::invalid_argument(fmt::format(
        "config is \"{}\", expected one of those listed for this problem: {}", name, fault));
  }
  return c;
}

std::vector<RankedConfig> rank_configs(const Plan& plan, const GemmProblem& problem) {
  const Card& card = plan.card();
  std::vector<RankedConfig> ranked;
  for (const int tokens : kTokenTiles) {
    for (Candidate candidate : candidates(tokens, problem, card)) {
      TileConfig& config = candidate.config;
      config = with_stages(config, problem.kind, card.sm_shared_bytes / candidate.sm_shares);
      if (fault_of(config, card, problem) != nullptr) continue;
      ranked.push_back(
          {config, estimate_microseconds(candidate, problem, plan.sms(), costs_for(problem))});
    }
  }
  std::ranges::sort(ranked, {},
                    [](const RankedConfig& r) { return std::tuple(r.microseconds, r.config); });
  const auto same = [](const RankedConfig& a, const RankedConfig& b) {
    return a.config == b.config;
  };
  ranked.erase(std::unique(ranked.begin(), ranked.end(), same), ranked.end());
  return ranked;
}

const ChosenConfigs& choose_configs(const Plan& plan, const std::vector<GemmProblem>& problems) {
  static std::mutex mutex;
  using Key = std::tuple<const Card*, int, std::vector<GemmProblem>>;
  static std::map<Key, ChosenConfigs> choices;
  Key key{&plan.card(), plan.sms(), problems};
  const std::lock_guard lock(mutex);
  auto found = choices.find(key);
  if (found == choices.end()) {
    found = choices.emplace(std::move(key), best_together(plan, problems)).first;
  }
  return found->second;
}

int64_t row_bucket(int64_t rows) {
  int64_t step = 1;
  while (rows > 8 * step) step *= 2;
  return (rows + step - 1) / step * step;
}

}  // namespace narrowmm::cuda
