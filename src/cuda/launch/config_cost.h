// The cost model that chooses default configs.
#pragma once

#include "cuda/launch/config.h"

namespace narrowmm::cuda {

// The tiles to consider, without their stage counts.
std::vector<TileConfig> tile_shapes(int tokens, const GemmProblem& problem);

// 2 if the kernel should leave half of each SM's shared memory to its neighbour in the stream.
int sm_shares(const TileConfig& config, const GemmProblem& problem, const Card& card);

int resident_clusters(const TileConfig& config, int sms);

double estimate_microseconds(const TileConfig& config, const GemmProblem& problem, int sms);

}  // namespace narrowmm::cuda
