// The cost model that chooses default configs.
#pragma once

#include <array>

#include "cuda/plan/gemm/config.h"

namespace narrowmm::cuda {

inline constexpr std::array kTokenTiles{8,   16,  32,  48,  64,  80,  96, 112,
                                        128, 144, 152, 160, 192, 256, 288};

struct Candidate {
  TileConfig config;  // with as many stages as fit
  int sm_shares = 1;  // into this part of an SM's shared memory
};

// Over all batches, with tiles of `tokens`.
double expected_token_tiles(const GemmProblem& problem, int tokens);

// How many clusters run at once.
int resident_clusters(const TileConfig& config, int sms);

double estimate_microseconds(const Candidate& candidate, const GemmProblem& problem, int sms);

}  // namespace narrowmm::cuda
