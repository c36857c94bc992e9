#include "cuda/launch/config_cost.h"

#include <algorithm>
#include <cmath>

namespace narrowmm::cuda {
namespace {

struct Load {
  double batches;      // that have rows
  double token_tiles;  // over all of them
  double width;        // tokens in a tile, on average
};

// Tokens pick experts at random, so an expert's rows are close to Poisson's distribution.
Load expected_load(const GemmProblem& problem, int tile) {
  const auto batches = static_cast<double>(problem.batches);
  if (problem.uniform) {
    const double tiles = std::ceil(problem.rows / tile);
    return {batches, batches * tiles, problem.rows / tiles};
  }
  const double rows = std::max(problem.rows, 1.0);
  const double mean = rows / batches;
  const double live = std::max(1.0, batches * (1 - std::exp(-mean)));
  double tiles = std::max(0.0, std::floor((mean - 4 * std::sqrt(mean)) / tile));
  for (double full = tiles + 1; full * tile < mean + 4 * std::sqrt(mean); ++full) {
    tiles += 0.5 * std::erfc((full * tile + 0.5 - mean) / std::sqrt(2 * mean));
  }
  const double token_tiles = live + batches * tiles;
  return {live, token_tiles, rows / token_tiles};
}

}  // namespace

std::vector<TileConfig> tile_shapes(int tokens, const GemmProblem& /*problem*/) {
  std::vector<TileConfig> shapes;
  for (const int warpgroups : {1, 2, 3, 4}) {
    for (const int slabs : {1, 2}) {
      for (const int chunks : {1, 2, 4}) {
        for (const int blocks : {1, 2, 3}) {
          for (const int split : {1, 2, 4}) {
            if (tokens <= 16 && (slabs > 1 || chunks == 1)) continue;
            if (tokens > 32 && (warpgroups == 1 || blocks > 1 || chunks == 4)) continue;
            shapes.push_back({tokens, warpgroups, slabs, chunks, 0, blocks, split});
          }
        }
      }
    }
  }
  return shapes;
}

int sm_shares(const TileConfig& config, const GemmProblem& /*problem*/, const Card& card) {
  return card.hopper && config.tokens <= 16 && config.blocks_per_sm == 1 ? 2 : 1;
}

// A cluster lies within one group of 16 or 18 SMs, so those of more than two blocks leave gaps.
int resident_clusters(const TileConfig& config, int sms) {
  const int gaps = config.split > 2 ? sms / 11 : 0;
  return std::max(1, (sms * config.blocks_per_sm - gaps) / config.split);
}

double estimate_microseconds(const TileConfig& config, const GemmProblem& problem, int sms) {
  const GemmGeometry geometry(problem.kind, config);
  const Load load = expected_load(problem, config.tokens);
  const double channel_tiles = std::ceil(static_cast<double>(problem.channels) / geometry.channels);
  const double parts = load.token_tiles * channel_tiles * config.split;
  const double chunks = std::ceil(static_cast<double>(problem.chunks) / config.split);
  const double units = chunks * config.warpgroups * config.slabs;
  const double unit_bytes = 64.0 * geometry.weight_stage_bytes / geometry.rows / config.chunks;
  const double decode = geometry.row_chunk_bytes == 128 ? 30 : 90;
  const double mma = std::max(64.0, 2 * (load.width + 4)) * (geometry.promotes ? 1.4 : 1);
  const double l2 = (unit_bytes + load.width * 128 / (config.warpgroups * config.slabs)) / 40;
  const double per_sm = std::ceil(parts / sms);
  const double rounds = std::ceil(parts / (sms * config.blocks_per_sm));
  const double epilogue = 500 + load.width * config.slabs * 6 + (config.split > 1 ? 1500 : 0);
  const double busy = per_sm * units * std::max({mma, decode, l2}) + rounds * epilogue;
  const double chain = rounds * (chunks * config.slabs * (100 + decode + mma / 2) + epilogue +
                                 chunks / config.chunks * 100);
  const double bytes = load.batches * channel_tiles * config.split * units * unit_bytes;
  const double in_flight = std::min<double>(parts, sms * config.blocks_per_sm) *
                           (config.stages - 1) * geometry.weight_stage_bytes;
  const double memory = bytes / std::min(3e6, in_flight / 1.2);
  const double compute = std::max(busy, chain) / 1700;
  return std::pow(std::pow(memory, 4) + std::pow(compute, 4), 0.25);
}

}  // namespace narrowmm::cuda
