// The cost model that chooses default configs.
#pragma once

#include <array>

#include "cuda/plan/gemm/config.h"

namespace narrowmm::cuda {

inline constexpr std::array kTokenTiles{8,   16,  32,  48,  64,  80,  96, 112,
                                        128, 144, 152, 160, 192, 256, 288};

// The model's constants, fitted to timings on an H100. bench/fit_costs.cpp fits them again.
struct Costs {
  // A slab's chunk, in cycles: what it takes of the SM, and how long its own warpgroup needs.
  double issue_cycles = 97;
  double decode_cycles = 43;
  double promotion_issue_cycles = 3.3;  // per token
  double chain_cycles = 160;
  double chain_token_cycles = 0.84;
  double promotion_chain_cycles = 4.5;  // per token
  // The same two for a stage and a tile.
  double stage_issue_cycles = 59;
  double stage_chain_cycles = 18;
  double tile_issue_cycles = 160;
  double tile_chain_cycles = 610;
  double output_cycles = 3.3;  // per token and slab
  double split_cycles = 2300;
  double split_block_cycles = 1800;
  // Most of that is the wait for a cluster's SMs, which a dense GEMM of few tiles finds idle.
  double few_tiles_split_share = 0.2;
  // A flipped tile's chunk with one warpgroup at work and with both, and its epilogue.
  double flipped_half_cycles = 900;
  double flipped_full_cycles = 1450;
  double flipped_tile_cycles = 1800;
  double flipped_tail_cycles = 10;   // more for a chunk, for each token of a tail
  double flipped_slab_cycles = 360;  // instead, for a chunk and a warpgroup of a tile with one slab
  // Of a paired GEMM's time: for going in step, and if all its tiles share their weights.
  double pair_cost = 0.02;
  double pair_saving = 0.05;

  double quantizer_microseconds = 3;  // of the pass between two GEMMs, beside its bytes
  double latency_microseconds = 0.52;
  double short_row_cost = 0.095;        // in DRAM, of reading one chunk of a strided row at a time
  double narrow_short_row_cost = 0.17;  // the same in a layer's narrowest tiles, which only load
  double token_byte_cost = 0.017;       // from L2, against a weight's byte from DRAM
  double block_microseconds = 0.18;     // per block of an SM, in a layer
  double overlap_order = 2.1;           // of the blend of loading and multiplying
  // In a dense GEMM: the part of a split that no load hides, for each sum; and the gain
  // if the blocks fill only half of their places, so that the next kernel can start beside them.
  double exchange_cycles = 0;
  double half_full_microseconds = 0;
};

// Dense GEMMs of one medium tile of tokens have constants of their own. Their few tiles run in
// step, so what a split of K or an idle SM costs is not averaged out.
const Costs& costs_for(const GemmProblem& problem);

struct Candidate {
  TileConfig config;  // with as many stages as fit
  int sm_shares = 1;  // into this part of an SM's shared memory
};

// Over all batches, with tiles of `tokens`.
double expected_token_tiles(const GemmProblem& problem, int tokens);

// How many clusters run at once.
int resident_clusters(const TileConfig& config, int sms);

double estimate_microseconds(const Candidate& candidate, const GemmProblem& problem, int sms,
                             const Costs& costs);

}  // namespace narrowmm::cuda
