// Fits the cost model's constants to the timings that bench/sweep_configs.py writes, and prints
// them for src/cuda/plan/gemm/config_cost.*. It needs no GPU. After scripts/build:
//
//   g++ -std=c++20 -O2 -Iinclude -Isrc bench/fit_costs.cpp -Lpython/narrowmm/lib -lnarrowmm -o fit
//   LD_LIBRARY_PATH=python/narrowmm/lib ./fit < timings.tsv
//
// Only differences between a problem's configs decide a choice, so each problem has an offset of
// its own. A constant that the timings say little about stays near its present value.
#include <algorithm>
#include <cmath>
#include <cstdio>
#include <iostream>
#include <map>
#include <sstream>

#include "cuda/plan/gemm/config_cost.h"

namespace {

using namespace narrowmm;
using namespace narrowmm::cuda;

#define COST(name) std::pair(#name, &Costs::name)
constexpr std::array kConstants{
    COST(issue_cycles),        COST(decode_cycles),       COST(promotion_issue_cycles),
    COST(chain_cycles),        COST(chain_token_cycles),  COST(promotion_chain_cycles),
    COST(stage_issue_cycles),  COST(stage_chain_cycles),  COST(tile_issue_cycles),
    COST(tile_chain_cycles),   COST(output_cycles),       COST(split_cycles),
    COST(split_block_cycles),  COST(flipped_half_cycles), COST(flipped_full_cycles),
    COST(flipped_tile_cycles), COST(flipped_slab_cycles), COST(latency_microseconds),
    COST(short_row_cost),      COST(token_byte_cost),     COST(few_tiles_split_share),
    COST(overlap_order),       COST(exchange_cycles),     COST(half_full_microseconds),
    COST(pair_cost),           COST(pair_saving)};

const Context kH100{Backend::kCuda, kOfflineDevice};

struct Timing {
  TileConfig config;
  double microseconds;
};

struct Sweep {
  GemmProblem problem;
  std::vector<Timing> timings;
};

Format format_named(const std::string& name) {
  for (int index = 0; index < formats::kFormatCount; ++index) {
    if (formats::format_info(Format(index)).name == name) return Format(index);
  }
  throw std::invalid_argument("there is no format " + name);
}

// A line is: weights' format, tokens' format, fast_accum, n, k, rows, config, microseconds.
GemmProblem read_problem(std::istream& fields) {
  std::string weights;
  std::string tokens;
  GemmProblem problem;
  GemmKind& kind = problem.kind;
  int64_t columns = 0;
  int64_t rows = 0;
  fields >> weights >> tokens >> kind.fast_accum >> problem.channels >> columns >> rows;
  kind.weights = format_named(weights);
  const formats::FormatInfo info = formats::format_info(kind.weights);
  const formats::FormatInfo token_info = formats::format_info(format_named(tokens));
  kind.source = info.is_packable() ? WeightSource::kPacked : WeightSource::kStrided;
  kind.group_size = info.is_packable() ? 0 : info.group_size;
  kind.side_alignment = 4;
  kind.element = token_info.runs_in_fp8() ? formats::kE4m3Element : Format::kBf16;
  kind.token_group_scales = token_info.fp8_scaling == formats::Fp8Scaling::kGroup;
  problem.can_flip = kind.token_group_scales && !info.is_packable();
  problem.chunks = (columns - 1) / chunk_columns_of(kind.element) + 1;
  problem.expect_uniform(rows);
  return problem;
}

using Sweeps = std::map<GemmProblem, Sweep>;

// By the constants that they use.
std::map<const Costs*, Sweeps> read_sweeps(std::istream& lines) {
  std::map<const Costs*, Sweeps> groups;
  for (std::string line; std::getline(lines, line);) {
    std::istringstream fields(line);
    const GemmProblem problem = read_problem(fields);
    std::string name;
    double microseconds = 0;
    if (!(fields >> name >> microseconds)) throw std::invalid_argument("cannot read: " + line);
    if (!name.starts_with('t')) continue;  // another strategy's
    Sweep& sweep = groups[&costs_for(problem)][problem];
    sweep.problem = problem;
    sweep.timings.push_back({parse_config(name, card_of(kH100), problem), microseconds});
  }
  return groups;
}

struct Quality {
  double squared_error = 0;  // relative, of the differences
  double loss = 0;           // the mean logarithm of the chosen config's time over the best one's
};

Quality judge(const Sweeps& sweeps, const Costs& costs) {
  Quality quality;
  for (const auto& [problem, sweep] : sweeps) {
    const double best = std::ranges::min(sweep.timings, {}, &Timing::microseconds).microseconds;
    std::pair chosen{HUGE_VAL, 0.0};
    double weights = 0;
    double sum = 0;
    double squares = 0;
    for (const auto& [config, microseconds] : sweep.timings) {
      const int bytes = GemmGeometry(problem.kind, config).shared_bytes * config.blocks_per_sm;
      const Candidate candidate{config, card_of(kH100).sm_shared_bytes / bytes};
      const double estimate = estimate_microseconds(candidate, problem, card_of(kH100).sms, costs);
      chosen = std::min(chosen, {estimate, microseconds});
      const double weight = std::pow(best / microseconds, 4);  // slow configs need only lose
      const double error = (estimate - microseconds) / best;
      weights += weight;
      sum += weight * error;
      squares += weight * error * error;
    }
    quality.squared_error += (squares / weights - std::pow(sum / weights, 2)) / std::ssize(sweeps);
    quality.loss += std::log(chosen.second / best) / std::ssize(sweeps);
  }
  return quality;
}

// One constant at a time, in ever smaller steps.
Costs fit(const Sweeps& sweeps, const Costs& now) {
  const auto objective = [&](const Costs& costs) {
    double drift = 0;
    for (const auto& [name, constant] : kConstants) {
      if (now.*constant != 0) drift += std::pow(std::log(costs.*constant / now.*constant), 2);
    }
    const Quality quality = judge(sweeps, costs);
    return quality.squared_error + 0.1 * quality.loss + 2e-4 * drift;
  };
  Costs best = now;
  double least = objective(best);
  for (double step = 1.5; step > 1.01; step = std::pow(step, 0.9)) {
    for (const auto& [name, constant] : kConstants) {
      for (const double factor : {step, 1 / step}) {
        Costs trial = best;
        trial.*constant *= factor;
        if (const double value = objective(trial); value < least)
          std::tie(best, least) = std::pair(trial, value);
      }
    }
  }
  return best;
}

void report(const Sweeps& sweeps, const Costs& now) {
  const Costs fitted = fit(sweeps, now);
  for (const auto& [name, constant] : kConstants) {
    std::printf("%-24s %8.3g  (now %.3g)\n", name, fitted.*constant, now.*constant);
  }
  for (const auto& [label, costs] : {std::pair{"now", now}, {"fitted", fitted}}) {
    const Quality quality = judge(sweeps, costs);
    std::printf("%-6s  error %.1f%%; its choices take %.3f times the best, over %zu problems\n",
                label, 100 * std::sqrt(quality.squared_error), std::exp(quality.loss),
                sweeps.size());
  }
}

}  // namespace

int main() {
  for (const auto& [now, sweeps] : read_sweeps(std::cin)) report(sweeps, *now);
}
