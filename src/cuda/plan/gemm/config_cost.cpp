// A GEMM takes the longer of two times, blended: that of its bytes, at the rate which its loads in
// flight can reach, and that of its rounds of tiles on the busiest SM.
#include "cuda/plan/gemm/config_cost.h"

#include <algorithm>
#include <cmath>

namespace narrowmm::cuda {
namespace {

constexpr double kCyclesPerMicrosecond = 1700;
constexpr double kBytesPerMicrosecond = 3.1e6;

// A maximum with soft corners: the lower the order, the closer to the sum.
double blend(double order, std::initializer_list<double> terms) {
  double sum = 0;
  for (const double term : terms) sum += std::pow(term, order);
  return std::pow(sum, 1 / order);
}

double ceil_ratio(double a, double b) { return std::ceil(a / b); }

struct Load {
  double token_tiles;  // over all batches
  double spread;       // its standard deviation
  double width;        // tokens in a tile, on average
};

// Tokens pick experts at random, so an expert's rows are close to Poisson's distribution.
Load expected_load(const GemmProblem& problem, int tile) {
  const auto batches = static_cast<double>(problem.batches);
  if (problem.uniform) {
    const double tiles = ceil_ratio(problem.rows, tile);
    return {batches * tiles, 0, problem.rows / tiles};
  }
  const double mean = problem.rows / batches;
  const double reach = 4 * std::sqrt(mean);
  double further = std::max(0.0, std::floor((mean - reach) / tile));  // tiles after the first
  double variance = 0;
  for (auto full = static_cast<int64_t>(further + 1) * tile;
       static_cast<double>(full) < std::min(problem.most_rows, mean + reach); full += tile) {
    const double chance =
        0.5 * std::erfc((static_cast<double>(full) + 0.5 - mean) / std::sqrt(2 * mean));
    further += chance;
    variance += chance * (1 - chance);
  }
  const double tiles = problem.live_batches + batches * further;
  return {tiles, std::sqrt(problem.live_variance + batches * variance), problem.rows / tiles};
}

// Whether `tile` is the narrowest that holds nearly every batch, or else an equal part of it. The
// model's constants do not know what an idle width or an overflow costs, so others rank behind.
bool suits_rows(const TileConfig& config, const GemmProblem& problem, bool promotes) {
  const int tile = config.tokens;
  const double mean = problem.rows / static_cast<double>(problem.batches);
  const auto rows_within = [&](double deviations) {
    return problem.uniform ? problem.rows
                           : std::min(problem.most_rows, mean + deviations * std::sqrt(mean));
  };
  const auto narrowest = [&](double rows, double widest) {
    const double part = rows / ceil_ratio(rows, widest);
    return *std::ranges::find_if(
        kTokenTiles, [&](int t) { return t >= part && !(promotes && t % 16 != 0 && t > 8); });
  };
  const double rows = rows_within(2);
  if (config.flipped)
    return rows > (problem.uniform && config.slabs == 2 ? kFlippedWarpgroupTokens : 16);
  if (problem.uniform && tile >= 64 && tile <= rows) return true;
  const bool packed = problem.kind.source == WeightSource::kPacked && !promotes;
  const bool suits_144 =
      packed ||
      GemmGeometry(problem.kind, {.tokens = 144, .warpgroups = 2, .slabs = 2, .chunks = 1})
          .promotes_in_halves;
  if (!problem.uniform && problem.kind.hopper) {
    // Rows that take several tiles are spread evenly, and one more tile costs little.
    if (rows > 256) return tile == 160 || (suits_144 && tile == 144);
    // Wider tiles than those have one slab. That saves under a tenth with even routing, and takes
    // up to 1.44 times as long without.
    if (!promotes && rows > (packed ? 160 : 192)) return tile == (packed ? 144 : 160);
    // Hot experts would decode their weights once for each 32 rows, and 48 cost the others little.
    if (packed && mean >= 15 && rows <= 48) return tile == 48;
    // The widest tile that decodes four slabs a stage is worth more overflows.
    if (suits_144 && narrowest(rows_within(1.3), 144) == 144) return tile == 144;
  }
  // Several tiles of more than 160 tokens pay only where they halve the decoding.
  const bool takes_widest = !promotes && problem.kind.hopper && (rows <= 288 || packed);
  return tile == narrowest(rows, takes_widest ? 288 : 160) ||
         (rows > 288 && tile == narrowest(rows, 160));
}

// The tokens that a tile's MMAs cover.
double mma_width(const TileConfig& config, const GemmGeometry& geometry, double width,
                 bool uniform) {
  if (config.tokens <= 32) return config.tokens;
  if (geometry.promotes) {
    return ceil_ratio(width + (uniform ? 0 : std::sqrt(width) / 2), geometry.part_tokens) *
           geometry.part_tokens;
  }
  return std::min<double>(config.tokens,
                          std::max(width + (uniform ? 0 : 4), geometry.fixed_width + 32.0));
}

// Relative to packed weights with 16-bit tokens.
double decode_effort(const GemmKind& kind, const GemmGeometry& geometry) {
  if (kind.source == WeightSource::kPacked) return kind.element == formats::kE4m3Element ? 1.3 : 1;
  if (kind.source == WeightSource::kSparse || geometry.row_chunk_bytes == kChunkBytes) return 0;
  return geometry.row_chunk_bytes == kChunkBytes / 2 ? 1.5 : 2.2;
}

double flipped_tile_cycles(const Costs& costs, const TileConfig& config, const GemmProblem& problem,
                           double tile_tokens) {
  const auto chunks = static_cast<double>(problem.chunks);
  if (config.slabs == 1) {
    return chunks * config.warpgroups * costs.flipped_slab_cycles + costs.flipped_tile_cycles / 2;
  }
  // Tiles vary about their mean, so these shares rise gradually.
  const double second_at_work = std::clamp(tile_tokens / kFlippedWarpgroupTokens - 0.75, 0.0, 1.0);
  const double with_tail = config.tail_tokens() == 0
                               ? 0
                               : std::clamp((tile_tokens - kFlippedTokens) / 32 + 0.5, 0.0, 1.0);
  return chunks * (std::lerp(costs.flipped_half_cycles, costs.flipped_full_cycles, second_at_work) +
                   with_tail * config.tail_tokens() * costs.flipped_tail_cycles) +
         costs.flipped_tile_cycles;
}

// How long an SM takes over one tile in each of its `blocks`.
double tile_microseconds(const Costs& costs, const TileConfig& config, const GemmProblem& problem,
                         const GemmGeometry& geometry, double tile_tokens, double blocks,
                         bool few_tiles) {
  if (config.flipped)
    return flipped_tile_cycles(costs, config, problem, tile_tokens) / kCyclesPerMicrosecond;
  const auto chunks = static_cast<double>(problem.chunks);
  const double stages = ceil_ratio(ceil_ratio(chunks, config.chunks), config.split);
  const double units = std::min(chunks, stages * config.chunks) * config.slabs;
  const double width = mma_width(config, geometry, tile_tokens, problem.uniform);
  // Bare codes spare mma.sync as much as its scaling costs.
  const bool waits = geometry.promotes && !(problem.kind.may_round && geometry.warp_mma);
  // The constants were fitted to partial sums that are waited for twice as often as these.
  const bool waits_less = geometry.promotes_in_halves || geometry.overlaps_parts;
  const double promoted = waits_less ? width / 2 : waits ? width : 0;
  const double decode = decode_effort(problem.kind, geometry);

  const double issue =
      costs.issue_cycles + costs.decode_cycles * decode + costs.promotion_issue_cycles * promoted;
  const double mma = problem.kind.hopper ? width : 3 * width;
  const double busy =
      config.warpgroups * (units * blend(4, {issue, mma}) + stages * costs.stage_issue_cycles +
                           costs.tile_issue_cycles);
  double chain =
      units * (costs.chain_cycles * std::max(decode, 1.3) / 1.3 + costs.chain_token_cycles * width +
               costs.promotion_chain_cycles * promoted) +
      stages * costs.stage_chain_cycles + costs.tile_chain_cycles +
      costs.output_cycles * width * config.slabs;
  if (config.split > 1) {
    chain += (costs.split_cycles + costs.split_block_cycles * config.split) *
             (few_tiles ? costs.few_tiles_split_share : 1);
  }
  return blend(3.9, {chain, blocks * busy}) / kCyclesPerMicrosecond;
}

// How long `blocks` take to read the expected weights.
double memory_microseconds(const Costs& costs, const TileConfig& config, const GemmProblem& problem,
                           const GemmGeometry& geometry, const Load& load, double blocks) {
  const auto chunks = static_cast<double>(problem.chunks);
  const double channel_tiles = static_cast<double>(problem.channels) / geometry.channels;
  const double bytes = problem.expected_weight_bytes();
  const double token_bytes =
      load.token_tiles * load.width * std::ceil(channel_tiles) * chunks * kChunkBytes;
  // Routed flipped tiles have short rows too, but were timed no slower for them.
  const bool short_rows =
      problem.kind.source != WeightSource::kPacked && (problem.uniform || !config.flipped);
  const bool only_loads = !problem.uniform && config.tokens == 8 && geometry.chunk_scales == 1;
  const double row_cost = only_loads ? costs.narrow_short_row_cost : costs.short_row_cost;
  const double traffic =
      bytes * (short_rows ? 1 + row_cost / config.chunks : 1) + costs.token_byte_cost * token_bytes;
  // The stages being multiplied are not in flight, and tiles that share weights load the same ones.
  const double stages = std::max(0.3, config.stages - (config.tokens > 32 ? 2.2 : 0.9));
  const double in_flight = blocks * stages * geometry.weight_stage_bytes /
                           std::sqrt(load.token_tiles / problem.live_batches);
  return blend(3.7,
               {traffic / kBytesPerMicrosecond, bytes * costs.latency_microseconds / in_flight});
}

}  // namespace

const Costs& costs_for(const GemmProblem& problem) {
  static constexpr Costs kUsual;
  static constexpr Costs kOneMediumTile{.issue_cycles = 47.8,
                                        .decode_cycles = 45.9,
                                        .promotion_issue_cycles = 2.38,
                                        .chain_cycles = 125,
                                        .chain_token_cycles = 1.68,
                                        .promotion_chain_cycles = 2.73,
                                        .stage_issue_cycles = 136,
                                        .stage_chain_cycles = 107,
                                        .split_cycles = 1610,
                                        .split_block_cycles = 1300,
                                        .few_tiles_split_share = 0.101,
                                        .latency_microseconds = 0.502,
                                        .short_row_cost = 0.0807,
                                        .token_byte_cost = 0.0123,
                                        .overlap_order = 2.49,
                                        .exchange_cycles = 0.526,
                                        .half_full_microseconds = 0.514};
  const bool one_medium_tile =
      problem.uniform && problem.kind.hopper && problem.rows > 16 && problem.rows <= 64;
  return one_medium_tile ? kOneMediumTile : kUsual;
}

double expected_token_tiles(const GemmProblem& problem, int tokens) {
  return expected_load(problem, tokens).token_tiles;
}

// A cluster lies within one group of 16 or 18 SMs, so those of more than two blocks leave gaps.
int resident_clusters(const TileConfig& config, int sms) {
  const int gaps = config.split > 2 ? sms * std::min(config.blocks_per_sm, 3) / 9 : 0;
  return std::max(1, (sms * config.blocks_per_sm - gaps) / config.cluster_blocks());
}

double estimate_microseconds(const Candidate& candidate, const GemmProblem& problem, int sms,
                             const Costs& costs) {
  const TileConfig& config = candidate.config;
  const GemmGeometry geometry(problem.kind, config);
  const Load load = expected_load(problem, config.tokens);
  const double outputs = load.token_tiles * static_cast<double>(problem.channels);
  const bool few_tiles = problem.uniform && outputs / 64 <= sms / 4.0;
  double time = 0;
  // A few more tiles can cost a whole round, so average over what the routing may give.
  for (const double deviations : {-1.2, 0.0, 1.2}) {
    const double token_tiles =
        std::max(1.0, std::round(load.token_tiles + deviations * load.spread));
    const double tiles =
        token_tiles * ceil_ratio(static_cast<double>(problem.channels), geometry.channels);
    // Wide tiles differ in length, so the blocks that draw them end about half a tile apart.
    const double clusters = resident_clusters(config, sms) * config.cluster_tiles();
    const bool drawn = !problem.uniform && config.tokens > 64 && tiles > clusters;
    const double rounds =
        drawn ? std::max(2.0, tiles / clusters + 0.5) : ceil_ratio(tiles, clusters);
    const double blocks = drawn ? clusters : ceil_ratio(tiles, rounds) * config.split;
    time += blend(costs.overlap_order,
                  {memory_microseconds(costs, config, problem, geometry, load, blocks) *
                       token_tiles / load.token_tiles,
                   rounds * tile_microseconds(costs, config, problem, geometry, load.width,
                                              ceil_ratio(blocks, sms), few_tiles)}) /
            3;
  }
  if (config.paired) {
    // A batch's only tile has no partner to share with.
    const double sharing = std::min(2 - 2 * problem.live_batches / load.token_tiles, 1.0);
    time *= sms < 2 ? 4 : 1 + costs.pair_cost - costs.pair_saving * sharing;
  }
  if (!suits_rows(config, problem, geometry.promotes)) time *= 1.5;
  if (problem.feeds_groups && !geometry.holds_groups) {
    time += costs.quantizer_microseconds +
            3 * problem.rows * static_cast<double>(problem.channels) / kBytesPerMicrosecond;
  }
  const bool leaves_room = candidate.sm_shares > 1;
  if (problem.uniform) {
    const double blocks = load.token_tiles * config.split *
                          ceil_ratio(static_cast<double>(problem.channels), geometry.channels);
    // Wider clusters crowd onto some SMs instead.
    const bool half_full =
        config.blocks_per_sm > 1 && config.split <= 2 && 2 * blocks <= sms * config.blocks_per_sm;
    const double exchanged = config.split > 1 ? load.width * geometry.rows : 0;
    return time + exchanged * costs.exchange_cycles / kCyclesPerMicrosecond -
           (leaves_room ? 0.84 : 0) - (half_full ? costs.half_full_microseconds : 0);
  }
  // Room for the second GEMM repays its shallower ring where each block has few, long tiles.
  const bool few_long_tiles = problem.chunks >= 32 && load.token_tiles <= 8;
  return time + costs.block_microseconds * config.blocks_per_sm +
         (leaves_room ? 0.5 - (few_long_tiles ? 0.025 * time : 0) : 0);
}

}  // namespace narrowmm::cuda
