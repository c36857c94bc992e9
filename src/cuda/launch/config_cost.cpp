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

// A slab's chunk, in cycles: what it takes of the SM, and how long its own warpgroup needs.
constexpr double kIssueCycles = 97;
constexpr double kDecodeCycles = 43;
constexpr double kPromotionIssueCycles = 3.3;  // per token
constexpr double kChainCycles = 160;
constexpr double kChainTokenCycles = 0.84;
constexpr double kPromotionChainCycles = 4.5;  // per token
// The same two for a stage and a tile.
constexpr double kStageIssueCycles = 59;
constexpr double kStageChainCycles = 18;
constexpr double kTileIssueCycles = 160;
constexpr double kTileChainCycles = 610;
constexpr double kOutputCycles = 3.3;  // per token and slab
constexpr double kSplitCycles = 2300;
constexpr double kSplitBlockCycles = 1800;

constexpr double kLatencyMicroseconds = 0.52;
constexpr double kShortRowCost = 0.095;  // in DRAM, of reading one chunk of a strided row at a time
constexpr double kTokenByteCost = 0.017;     // from L2, against a weight's byte from DRAM
constexpr double kBlockMicroseconds = 0.18;  // per block of an SM, in a layer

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

// Whether `tile` is the narrowest that holds nearly every batch, or else an equal part of it. The
// model's constants do not know what an idle width or an overflow costs, so others rank behind.
bool suits_rows(int tile, const GemmProblem& problem, bool promotes) {
  const double mean = problem.rows / static_cast<double>(problem.batches);
  const double rows =
      problem.uniform ? problem.rows : std::min(problem.most_rows, mean + 2 * std::sqrt(mean));
  const auto narrowest = [&](double widest) {
    const double part = rows / divide_up(rows, widest);
    return *std::ranges::find_if(
        kTokenTiles, [&](int t) { return t >= part && !(promotes && t % 16 != 0 && t > 8); });
  };
  if (problem.uniform && tile >= 64 && tile <= rows) return true;
  // Several tiles of more than 160 tokens pay only where they halve the decoding.
  const bool takes_widest = !promotes && problem.kind.hopper &&
                            (rows <= 288 || problem.kind.source == WeightSource::kPacked);
  return tile == narrowest(takes_widest ? 288 : 160) || (rows > 288 && tile == narrowest(160));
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

class CandidateList {
 public:
  CandidateList(int tokens, const GemmProblem& problem, const Card& card)
      : tokens_(tokens),
        problem_(problem),
        row_bytes_(GemmGeometry(problem.kind, {}).row_chunk_bytes),
        deep_(row_bytes_ <= 32 ? 4 : 2) {
    if (tokens > 64) {
      add_wide();
    } else if (tokens > 16) {
      add_medium();
    } else if (!card.hopper) {
      add_narrow_portable();
    } else if (problem.uniform) {
      add_narrow_dense();
    } else {
      add_narrow_routed(card.sms);
    }
    if (!card.hopper) add(1, 1, 2, 1);  // fits the smallest card
  }

  std::vector<Candidate> found;

 private:
  static constexpr int kHalf = 2;  // of each SM, so that the next kernel can start loading

  void add(int warpgroups, int slabs, int chunks, int blocks,
           std::initializer_list<int> splits = {1}, int sm_shares = 1) {
    for (const int split : splits) {
      found.push_back({{tokens_, warpgroups, slabs, chunks, 0, blocks, split}, sm_shares});
    }
  }
  bool promotes() const { return GemmGeometry(problem_.kind, {}).promotes; }
  bool decodes() const { return row_bytes_ < kChunkBytes; }

  void add_wide() {
    if (promotes() && tokens_ > 160) return;
    add(2, 2, 1, 1);
    if (tokens_ <= 112) add(2, 2, 2, 1);
    for (const int chunks : {1, 2}) {
      if (chunks > 1 && (tokens_ > 256 || (problem_.uniform && !decodes()))) break;
      add(3, 1, chunks, 1);
      if (problem_.uniform) add(3, 1, chunks, 1, {2});
      if (problem_.uniform || tokens_ > 160 || promotes() || !problem_.kind.hopper)
        add(2, 1, chunks, 1);
      if (problem_.uniform && tokens_ <= 128) add(2, 1, chunks, 1, {2, 3});
    }
    if (tokens_ <= 128 && problem_.uniform) add(1, 1, 1, 2, {2});
  }

  void add_medium() {
    add(3, 1, deep_, 1);
    add(2, 2, tokens_ < 64 ? deep_ : deep_ / 2, 1);
    if (decodes() && tokens_ == 64) add(3, 2, deep_ / 2, 1);
    if (decodes() && problem_.follows_gemm) add(4, 2, deep_ / 2, 1);
    add(2, 1, deep_ / 2, 1, {1, 2, 3});
    add(1, 1, 2, 1, {1, 2});
  }

  void add_narrow_portable() {
    for (const int blocks : {1, 2}) {
      add(1, 1, deep_, blocks);
      add(2, 1, deep_, blocks);
    }
    add(1, 1, deep_, 3);
    add(3, 1, deep_, 1);
  }

  // Blocks of two warpgroups that leave room crowd onto some SMs, which only a split K cannot bear.
  void add_narrow_dense() {
    add(1, 1, deep_, 3);
    add(2, 1, deep_, 2, {1, 2});
    if (decodes()) {
      add(1, 1, deep_, 4, {1, 2, 3, 4});
      add(1, 1, deep_, 2, {1, 2, 3}, kHalf);
    } else {
      add(2, 1, deep_, 1, {1}, kHalf);
      add(1, 1, 4, 1, {1, 2, 4});
    }
  }

  // Small tiles spread best over the SMs. A second GEMM fills each SM, since blocks that leave room
  // crowd onto the SMs that the first one frees first.
  void add_narrow_routed(int sms) {
    const int channels = is_gated(problem_.kind.activation) ? 32 : 64;
    const double tiles = expected_load(problem_, tokens_).token_tiles *
                         divide_up(static_cast<double>(problem_.channels), channels);
    const bool many = tiles > 4 * sms;
    const bool second = problem_.follows_gemm;
    const bool packed16 = problem_.kind.source == WeightSource::kPacked && deep_ == 4;
    if (tokens_ == 16 && tiles > 2 * sms) {
      if (decodes()) add(4, 1, deep_, 1);
      add(2, 2, deep_, 1);
      add(3, 1, deep_, 1);
    } else if (!decodes()) {
      add(1, 1, 2, 2);
      add(1, 1, 2, 3);
      if (!second || problem_.chunks >= 32) add(1, 1, 4, 1);
      if (!second) add(1, 1, 2, 4, {2, 3, 4});
      if (!second && !promotes()) add(1, 1, 4, 1, {1}, kHalf);
      if (second && many) add(2, 1, 2, 2);
    } else if (!many) {
      add(1, 1, deep_, 2);
      add(1, 1, deep_, 3);
      add(1, 1, deep_, 4);
      if (!second) add(1, 1, deep_, 4, {2, 3, 4});
    } else if (second) {
      add(1, 1, deep_, 3);
      if (problem_.chunks <= 16) add(3, 2, deep_, 1);
      if (!packed16) add(3, 1, deep_, 1);
    } else if (packed16 && tiles > 8 * sms) {
      add(1, 1, deep_, 2, {1}, kHalf);
    } else {
      add(1, 1, deep_, 3);
      if (!packed16) add(3, 1, deep_, 1);
    }
    if (problem_.kind.source != WeightSource::kPacked && decodes()) add(1, 1, deep_, 2, {1, 2});
  }

  int tokens_;
  const GemmProblem& problem_;
  int row_bytes_;  // of a weight row in a chunk
  int deep_;       // the chunks of a stage with 128 to 256 bytes of each row
};

// How long an SM takes over one tile in each of its `blocks`.
double tile_microseconds(const TileConfig& config, const GemmProblem& problem,
                         const GemmGeometry& geometry, double tile_tokens, double blocks) {
  const auto chunks = static_cast<double>(problem.chunks);
  const double stages = divide_up(divide_up(chunks, config.chunks), config.split);
  const double units = std::min(chunks, stages * config.chunks) * config.slabs;
  const double width = mma_width(config, geometry, tile_tokens, problem.uniform);
  const double promoted = geometry.promotes ? width : 0;
  const double decode = decode_effort(problem.kind, geometry);

  const double issue = kIssueCycles + kDecodeCycles * decode + kPromotionIssueCycles * promoted;
  const double mma = problem.kind.hopper ? width : 3 * width;
  const double busy = config.warpgroups * (units * blend(4, {issue, mma}) +
                                           stages * kStageIssueCycles + kTileIssueCycles);
  double chain = units * (kChainCycles * std::max(decode, 1.3) / 1.3 + kChainTokenCycles * width +
                          kPromotionChainCycles * promoted) +
                 stages * kStageChainCycles + kTileChainCycles +
                 kOutputCycles * width * config.slabs;
  if (config.split > 1) chain += kSplitCycles + kSplitBlockCycles * config.split;
  return blend(3.9, {chain, blocks * busy}) / kCyclesPerMicrosecond;
}

// How long `blocks` take to read the expected weights.
double memory_microseconds(const TileConfig& config, const GemmProblem& problem,
                           const GemmGeometry& geometry, const Load& load, double blocks) {
  const auto chunks = static_cast<double>(problem.chunks);
  const double channel_tiles = static_cast<double>(problem.channels) / geometry.channels;
  const double bytes =
      problem.live_batches * channel_tiles * chunks * geometry.weight_stage_bytes / config.chunks;
  const double token_bytes =
      load.token_tiles * load.width * std::ceil(channel_tiles) * chunks * kChunkBytes;
  const bool strided = problem.kind.source != WeightSource::kPacked;
  const double traffic =
      bytes * (strided ? 1 + kShortRowCost / config.chunks : 1) + kTokenByteCost * token_bytes;
  // The stages being multiplied are not in flight, and tiles that share weights load the same ones.
  const double stages = std::max(0.3, config.stages - (config.tokens > 32 ? 2.2 : 0.9));
  const double in_flight = blocks * stages * geometry.weight_stage_bytes /
                           std::sqrt(load.token_tiles / problem.live_batches);
  return blend(3.7, {traffic / kBytesPerMicrosecond, bytes * kLatencyMicroseconds / in_flight});
}

}  // namespace

std::vector<Candidate> candidates(int tokens, const GemmProblem& problem, const Card& card) {
  return CandidateList(tokens, problem, card).found;
}

// A cluster lies within one group of 16 or 18 SMs, so those of more than two blocks leave gaps.
int resident_clusters(const TileConfig& config, int sms) {
  const int gaps = config.split > 2 ? sms * std::min(config.blocks_per_sm, 3) / 9 : 0;
  return std::max(1, (sms * config.blocks_per_sm - gaps) / config.split);
}

double estimate_microseconds(const Candidate& candidate, const GemmProblem& problem, int sms) {
  const TileConfig& config = candidate.config;
  const GemmGeometry geometry(problem.kind, config);
  const Load load = expected_load(problem, config.tokens);
  double time = 0;
  // A few more tiles can cost a whole round, so average over what the routing may give.
  for (const double deviations : {-1.2, 0.0, 1.2}) {
    const double token_tiles =
        std::max(1.0, std::round(load.token_tiles + deviations * load.spread));
    const double tiles =
        token_tiles * divide_up(static_cast<double>(problem.channels), geometry.channels);
    const double rounds = divide_up(tiles, resident_clusters(config, sms));
    const double blocks = divide_up(tiles, rounds) * config.split;
    time += blend(2.1, {memory_microseconds(config, problem, geometry, load, blocks) * token_tiles /
                            load.token_tiles,
                        rounds * tile_microseconds(config, problem, geometry, load.width,
                                                   divide_up(blocks, sms))}) /
            3;
  }
  if (!suits_rows(config.tokens, problem, geometry.promotes)) time *= 1.5;
  const bool leaves_room = candidate.sm_shares > 1;
  if (problem.uniform) return time - (leaves_room ? 0.84 : 0);
  // Room for the second GEMM repays its shallower ring where each block has few, long tiles.
  const bool few_long_tiles = problem.chunks >= 32 && load.token_tiles <= 8;
  return time + kBlockMicroseconds * config.blocks_per_sm +
         (leaves_room ? 0.5 - (few_long_tiles ? 0.025 * time : 0) : 0);
}

}  // namespace narrowmm::cuda
