// One launch of the GEMM kernel, for a lone GEMM and for both of a layer's.
#pragma once

#include "cuda/plan/gemm/config.h"
#include "cuda/plan/gemm/weights.h"

namespace narrowmm::cuda {

// How full masked batches are taken to be: their capacity is for the worst case.
inline constexpr double kMaskedFill = 0.25;

struct GemmLaunch {
  GemmWeights weights;
  Activation activation;
  PerBatch output_scale{1};
  Matrix out;  // FP32, BF16, FP16 or kFp8
  PerBatch out_global_scale{1};
  // Takes the place of `out`, whose values it gets as Fp8Group. Needs a flipped config.
  std::optional<TokenOperand> quantized_out;
  bool fast_accum = false;
  bool batch_invariant = false;

  TokenOperand tokens;
  int64_t token_rows = 0;
  const int32_t* route = nullptr;
  bool route_is_foreign = false;     // the caller's, so it may lead anywhere
  bool awaits_token_vector = false;  // one is added after the config is chosen
  Vector token_vector;
  bool token_vector_follows_route = true;

  TileTable tiles;  // without entries, every batch of `out` is full
  // The tile table was complete before the previous kernel of this call started.
  bool tiles_are_settled = false;
  bool draws_spare_tickets = false;  // for a third GEMM on one tile table
  // For two GEMMs that share a tile table, with no kernel between them; see
  // gemm/schedule/handover.cuh.
  bool announces_rows = false;
  uint32_t awaited_arrivals = 0;
  bool spares_cache = false;               // L2 holds something that is worth more than the weights
  const RowTarget* row_targets = nullptr;  // if not null, rows are added to these rows of `out`
  int32_t slab_tiles = 0;
};

// Needs of `launch` only what precedes `tokens`, tokens.element, tokens.scale_kind, and whether
// there is a token vector or a foreign route.
GemmProblem problem_of(const Plan& plan, const GemmLaunch& launch);

void plan_gemm_launch(Plan& plan, const GemmLaunch& launch, const TileConfig& config);

// How often such a launch announces each token tile, if it announces rows.
uint32_t announcements(const GemmLaunch& launch, const TileConfig& config);

}  // namespace narrowmm::cuda
