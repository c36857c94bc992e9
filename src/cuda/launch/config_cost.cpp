// A GEMM takes the longer of two times, blended: that of its bytes, at the rate which its loads in
// flight can reach, and that of its rounds of tiles on the busiest SM. The constants are a least
// squares fit to timings of some 600 kernels on an H100; docs/performance.md has the method.
#include "cuda/launch/config_cost.h"

#include <algorithm>
#include <cmath>

namespace narrowmm::cuda {
namespace {

constexpr double kCyclesPerMicrosecond = 1700;
constexpr double kBytesPerMicrosecond = 3.1e6;

constexpr double k_issue = 48.0;
constexpr double k_decode = 31.0;
constexpr double k_promote = 1.5;
constexpr double k_mma = 0.27;
constexpr double k_l2 = 260.0;
constexpr double k_c0 = 47.0;
constexpr double k_c1 = 3.3e-06;
constexpr double k_c2 = 3.4;
constexpr double k_stage = 1e-14;
constexpr double k_stage_i = 45.0;
constexpr double k_tile = 620.0;
constexpr double k_tile_w = 1.3;
constexpr double k_tile_i = 180.0;
constexpr double k_tile_wi = 7.5;
constexpr double k_gate = 1.8;
constexpr double k_split = 1800.0;
constexpr double k_split_w = 15.0;
constexpr double k_split_k = 170.0;
constexpr double k_lat = 0.53;
constexpr double k_hold = 0.83;
constexpr double k_smbw = 250.0;
constexpr double k_wpe = 2.2;
constexpr double k_pn = 2.5;
constexpr double k_pc = 1.5;
constexpr double k_pb = 4.0;
constexpr double k_prom_c = 2.1;
constexpr double k_many = 0.19;
// END

// A maximum with soft corners: the lower the order, the closer to the sum.
double blend(double order, std::initializer_list<double> terms) {
  double sum = 0;
  for (const double term : terms) sum += std::pow(term, order);
  return std::pow(sum, 1 / order);
}

double divide_up(double a, double b) { return std::ceil(a / b); }

struct Load {
  double token_tiles;  // over all batches
  double spread;       // its standard deviation
  double width;        // tokens in a tile, on average
};

// Tokens pick experts at random, so an expert's rows are close to Poisson's distribution.
Load expected_load(const GemmProblem& problem, int tile) {
  const auto batches = static_cast<double>(problem.batches);
  if (problem.uniform) {
    const double tiles = divide_up(problem.rows, tile);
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

// The tokens that a tile's MMAs cover.
double mma_width(const TileConfig& config, const GemmGeometry& geometry, double width,
                 bool uniform) {
  if (config.tokens <= 32) return config.tokens;
  if (geometry.promotes) {
    return divide_up(width + (uniform ? 0 : std::sqrt(width) / 2), geometry.part_tokens) *
           geometry.part_tokens;
  }
  return std::min<double>(config.tokens,
                          std::max(width + (uniform ? 0 : 4), geometry.fixed_width + 32.0));
}

// Relative to packed weights with 16-bit tokens.
double decode_effort(const GemmKind& kind, const GemmGeometry& geometry) {
  if (kind.source == WeightSource::kPacked) return kind.element == Format::kFp8 ? 1.3 : 1;
  if (kind.source == WeightSource::kSparse || geometry.row_chunk_bytes == kChunkBytes) return 0;
  return geometry.row_chunk_bytes == kChunkBytes / 2 ? 1.5 : 2.2;
}

}  // namespace

std::vector<Candidate> candidates(int tokens, const GemmProblem& problem, const Card& card) {
  const GemmGeometry geometry(problem.kind, {});
  // A stage should hold 128 to 256 bytes of each weight row.
  const int deep = geometry.row_chunk_bytes <= 32 ? 4 : 2;
  const int shallow = deep / 2;
  std::vector<Candidate> found;
  const auto add = [&](int warpgroups, int slabs, int chunks, int blocks,
                       std::initializer_list<int> splits = {1}, int shares = 1) {
    for (const int split : splits)
      found.push_back({{tokens, warpgroups, slabs, chunks, 0, blocks, split}, shares});
  };
  if (tokens <= 16) {
    add(1, 1, deep, 2);
    add(1, 1, deep, 3);
    add(1, 1, deep, 4, {1, 2, 3, 4});
    add(2, 1, deep, 1);
    add(2, 1, deep, 2, {1, 2, 3, 4});
    add(3, 1, deep, 1);
    if (geometry.row_chunk_bytes < kChunkBytes) {
      add(4, 1, deep, 1);
      add(2, 2, deep, 1);
      add(3, 2, deep, 1);
    } else {
      add(1, 1, 4, 1);
      add(2, 2, 1, 1);
    }
    if (card.hopper) {  // half an SM each, so that the next kernel's blocks can start loading
      add(1, 1, deep, 2, {1, 2, 3}, 2);
      add(2, 1, deep, 1, {1, 2}, 2);
      if (geometry.row_chunk_bytes == kChunkBytes) add(1, 1, 4, 1, {1}, 2);
    }
  } else if (tokens <= 64) {
    for (const int chunks : {shallow, deep}) {
      add(2, 2, chunks, 1);
      add(4, 1, chunks, 1);
    }
    add(3, 1, deep, 1);
    add(3, 2, shallow, 1);
    add(4, 2, shallow, 1);
    add(2, 1, shallow, 1, {1, 2, 3, 4});
    add(1, 1, 2, 1, {1, 2});
  } else {
    add(2, 2, 1, 1);
    add(3, 1, 1, 1);
    add(3, 1, 2, 1, {1, 2});
    add(2, 1, 1, 1, {1, 2, 3});
    add(2, 1, 2, 1, {1, 2, 3});
    if (tokens <= 128) add(1, 1, 1, 2, {2});
  }
  if (!card.hopper) add(1, 1, 2, 1);  // fits the smallest card
  return found;
}

// A cluster lies within one group of 16 or 18 SMs, so those of more than two blocks leave gaps.
int resident_clusters(const TileConfig& config, int sms) {
  const int gaps = config.split > 2 ? sms / 11 : 0;
  return std::max(1, (sms * config.blocks_per_sm - gaps) / config.split);
}

double estimate_microseconds(const Candidate& candidate, const GemmProblem& problem, int sms) {
  const TileConfig& config = candidate.config;
  const GemmGeometry geometry(problem.kind, config);
  const Load load = expected_load(problem, config.tokens);
  const bool gated = is_gated(problem.kind.activation);
  const auto channels = static_cast<double>(problem.channels);
  const auto row_chunks = static_cast<double>(problem.chunks);
  const double stages = divide_up(divide_up(row_chunks, config.chunks), config.split);
  const double units = std::min(row_chunks, stages * config.chunks) * config.slabs;
  const double row_bytes = 1.0 * geometry.weight_stage_bytes / geometry.rows / config.chunks;
  const double width = mma_width(config, geometry, load.width, problem.uniform);
  const double promoted = geometry.promotes ? width : 0;
  const double decode = decode_effort(problem.kind, geometry);
  const double outputs = width * config.slabs * (gated ? 1 + k_gate : 1);

  const double issue = k_issue + k_decode * decode + k_promote * promoted;
  const double mma = k_mma * width;
  const double l2 =
      (64 * row_bytes + load.width * kChunkBytes / (config.warpgroups * config.slabs)) / k_l2;
  const double chain =
      units * (k_c0 + k_c1 * k_decode * decode + k_c2 * mma + k_prom_c * promoted) +
      stages * k_stage + k_tile + k_tile_w * outputs +
      (config.split > 1 ? k_split + k_split_w * outputs + k_split_k * config.split : 0);
  const double busy = config.warpgroups * (units * blend(4, {issue, mma, l2}) + stages * k_stage_i +
                                           k_tile_i + k_tile_wi * outputs);
  double total = 0;
  for (const double deviations : {-1.2, 0.0, 1.2}) {
    const double token_tiles =
        std::max(1.0, std::round(load.token_tiles + deviations * load.spread));
    const double tiles = token_tiles * divide_up(channels, geometry.channels);
    const double rounds = divide_up(tiles, resident_clusters(config, sms));
    const double blocks = divide_up(tiles, rounds) * config.split;
    const double tile = blend(k_pc, {chain, divide_up(blocks, sms) * busy}) / kCyclesPerMicrosecond;
    const double in_flight = blocks * (config.stages - k_hold * (config.tokens > 32 ? 2 : 1)) *
                             geometry.weight_stage_bytes /
                             std::sqrt(load.token_tiles / problem.live_batches);
    const double bytes = problem.live_batches * channels * (gated ? 2 : 1) * row_chunks *
                         row_bytes * token_tiles / load.token_tiles;
    const double memory = blend(
        k_pb, {(bytes + k_wpe * problem.rows * channels * 2) / kBytesPerMicrosecond,
               bytes * k_lat / in_flight, bytes / std::min<double>(blocks, sms) / (k_smbw * 1e3)});
    total += blend(k_pn, {memory, rounds * tile});
  }
  return total / 3 + (problem.uniform ? 0 : k_many * config.blocks_per_sm);
}

}  // namespace narrowmm::cuda
