#include "cuda/plan/gemm/launch.h"

#include "cuda/kernels/gemm/schedule/rounds.h"
#include "cuda/plan/gemm/config_cost.h"
#include "cuda/plan/gemm/kernel_name.h"
#include "cuda/plan/steps/support.h"

#include <fmt/format.h>

#include <algorithm>
#include <stdexcept>

namespace narrowmm::cuda {
namespace {

using support::divide_up;

bool is_always(const PerBatch& number, float value) {
  return number.values == nullptr && std::min(number.value, kNoLimit) == value;
}

bool takes_vector_stores(const Matrix& out) {
  const int run_bytes = formats::format_info(out.format).bits;
  return out.format != Format::kFp32 && out.columns % 8 == 0 &&
         support::is_aligned(out.data, run_bytes) && out.row_stride_bytes % run_bytes == 0 &&
         (out.batches == 1 || out.batch_stride_bytes % run_bytes == 0);
}

// A flipped tile reads whole blocks of weights as they lie, and has only the plainest epilogue.
bool can_flip(const GemmKind& kind, const GemmWeights& weights) {
  const auto lies_in_blocks = [](const WeightOperand& operand) {
    const Matrix& matrix = operand.matrix;
    return matrix.row_map.step == 1 && matrix.row_map.shuffle == 0 && matrix.row_phase == 0;
  };
  return kind.hopper &&
         formats::format_info(kind.weights).fp8_scaling == formats::Fp8Scaling::kBlock &&
         kind.element == formats::kE4m3Element && kind.source == WeightSource::kStrided &&
         kind.token_group_scales && !kind.token_vector && !kind.channel_vectors &&
         !kind.batch_invariant && kind.vector_stores && kind.out != formats::kE4m3Element &&
         std::ranges::all_of(weights.operands, lies_in_blocks);
}

void describe_epilogue(const GemmLaunch& launch, GemmParams& params) {
  const Matrix& out = launch.out;
  if (out.rows > 1 && out.row_stride_bytes > kMostRowStrideBytes) {
    throw std::invalid_argument(
        fmt::format("the rows of out are {} bytes apart, expected less than 4 GiB on a GPU",
                    out.row_stride_bytes));
  }
  params.numbers[kAlpha] = launch.activation.alpha;
  params.numbers[kBeta] = launch.activation.beta;
  params.numbers[kLimit] = launch.activation.limit;
  params.numbers[kActivationScale] = launch.activation.input_scale;
  params.numbers[kOutputScale] = launch.output_scale;
  params.numbers[kTokenGlobalScale] = launch.tokens.global_scale;
  params.numbers[kOutGlobalScale] = launch.out_global_scale;
  params.numbers_on_device = std::ranges::any_of(
      params.numbers, [](const PerBatch& number) { return number.values != nullptr; });
  params.row_targets = launch.row_targets;
  params.slab_tiles = launch.slab_tiles;
  params.token_vector = launch.token_vector;
  params.token_vector_follows_route = launch.token_vector_follows_route;
  params.out = out.data;
  params.out_row_stride_bytes = out.row_stride_bytes;
  params.out_batch_stride_bytes = out.batches == 1 ? 0 : out.batch_stride_bytes;
  if (const std::optional<TokenOperand>& groups = launch.quantized_out) {
    params.out = const_cast<void*>(groups->data);
    params.out_row_stride_bytes = groups->row_stride_bytes;
    params.out_batch_stride_bytes = groups->batch_stride_bytes;
    params.out_scales = const_cast<float*>(groups->scales);
    params.out_scale_batch_stride = groups->scale_batch_stride;
  }
}

void describe_schedule(const GemmLaunch& launch, const TileConfig& config, GemmParams& params) {
  const int64_t tile_stages = divide_up(params.chunks, config.chunks);
  const int counter = launch.draws_spare_tickets ? 2 : int{launch.tiles_are_settled};
  const bool draws = launch.tiles.entries != nullptr && config.cluster_blocks() == 1;
  if (draws) params.tickets = &launch.tiles.header->tickets[counter];
  // A hand that does not fill the ring would leave it idle while the next one is dealt.
  params.least_hand = draws || launch.announces_rows
                          ? static_cast<uint32_t>(divide_up(config.stages, tile_stages))
                          : kMostHandTiles;
  // Tiles that share weights find them in L2 only if they run together. Flipped ones differ much in
  // length, so their blocks would drift apart within a long hand.
  const int most_flipped = launch.row_targets != nullptr ? 2 : 4;
  params.most_hand =
      draws && config.flipped
          ? static_cast<uint32_t>(std::min<int64_t>(divide_up(32, tile_stages), most_flipped))
          : kMostHandTiles;
  params.announces_rows = launch.announces_rows;
  params.awaited_arrivals = launch.awaited_arrivals;
}

// Weights can be the first to leave L2 only if a stage uses all that was fetched for it. Fetching
// single lines costs DRAM up to 2%, so something must gain from the room.
bool fetches_lines(const GemmLaunch& launch, const TileConfig& config,
                   const GemmGeometry& geometry) {
  const bool one_tile = launch.tiles.entries == nullptr && launch.out.rows <= config.tokens;
  return (launch.spares_cache || one_tile) && launch.weights.leading_columns == 0 &&
         config.chunks * geometry.row_chunk_bytes == kChunkBytes &&
         launch.weights.matrix().row_stride_bytes % kChunkBytes == 0;
}

// What the kernel fetches before its tokens. More only queues up in front of them.
void describe_overlap(const Plan& plan, const GemmLaunch& launch, const TileConfig& config,
                      int64_t all_blocks_stage_bytes, GemmParams& params) {
  constexpr int64_t kPrefetchBytes = 4'000'000;  // what DRAM delivers between two kernels
  constexpr int kStagesBeforeRoute = 2;
  constexpr int kStagesBeforeRows = 4;  // of the GEMM before
  const bool uniform = launch.tiles.entries == nullptr;
  params.weights_ready = launch.tiles_are_settled && !launch.weights.converted;
  // A lone GEMM's successor would only prefetch too soon. Clusters are different: launched late,
  // they crowd onto the SMs that finish first.
  params.release_late = uniform && config.cluster_blocks() == 1;
  if (!plan.card().hopper || !plan.context().dependent_launch) return;
  if (uniform) {
    params.early_stages = static_cast<int32_t>((kPrefetchBytes + all_blocks_stage_bytes / 2) /
                                               all_blocks_stage_bytes);
  } else {
    params.early_stages =
        params.weights_ready ? std::min(config.stages, kStagesBeforeRows) : kStagesBeforeRoute;
  }
}

}  // namespace

GemmProblem problem_of(const Plan& plan, const GemmLaunch& launch) {
  const Matrix& weights = launch.weights.matrix();
  GemmProblem problem;
  GemmKind& kind = problem.kind;
  kind.weights = weights.format;
  kind.source = launch.weights.source;
  kind.group_size = launch.weights.group_size;
  kind.long_blocks =
      kind.source == WeightSource::kPacked && formats::packed_blocks(weights).is_long;
  kind.side_alignment = launch.weights.side_alignment;
  kind.regroups_rows = launch.weights.row_runs > 1;
  kind.element = launch.tokens.element;
  kind.fast_accum = launch.fast_accum && kind.element == formats::kE4m3Element;
  kind.batch_invariant = launch.batch_invariant;
  kind.may_round = kind.source == WeightSource::kPacked && kind.group_size != 0 &&
                   !formats::is_narrow(weights) && kind.element != formats::kE4m3Element &&
                   (plan.card().hopper || kind.element == Format::kFp16);
  kind.token_group_scales = launch.tokens.scale_kind == TokenScales::kPerGroup;
  kind.token_row_scales = launch.tokens.scale_kind == TokenScales::kPerRow;
  kind.token_vector =
      launch.token_vector.data != nullptr || launch.awaits_token_vector || launch.route_is_foreign;
  for (const WeightOperand& operand : launch.weights.operands) {
    kind.channel_vectors |= operand.bias.data != nullptr || operand.channel_scale.data != nullptr;
  }
  kind.shared_scales = formats::format_info(weights.format).group_rows > 1 &&
                       !is_gated(launch.activation.kind) && weights.row_phase % 16 == 0;
  kind.activation = launch.activation.kind;
  kind.plain_activation = is_always(launch.activation.limit, kNoLimit) &&
                          is_always(launch.activation.beta, 0) &&
                          is_always(launch.activation.input_scale, 1);
  kind.out = launch.out.format;
  kind.quantizes_groups = launch.quantized_out.has_value();
  kind.vector_loads = weights.columns * formats::format_info(kind.element).bits % 128 == 0;
  kind.vector_stores = takes_vector_stores(launch.out);
  kind.hopper = plan.card().hopper;
  kind.adds_rows = launch.row_targets != nullptr;
  problem.can_flip = can_flip(kind, launch.weights);
  problem.batches = weights.batches;
  problem.channels = launch.out.columns;
  problem.chunks =
      divide_up(weights.columns + launch.weights.leading_columns, chunk_columns_of(kind.element));
  return problem;
}

void plan_gemm_launch(Plan& plan, const GemmLaunch& launch, const TileConfig& config) {
  const bool uniform = launch.tiles.entries == nullptr;
  const GemmProblem problem = problem_of(plan, launch);
  const GemmGeometry geometry(problem.kind, config);
  if ((config.flipped && !problem.can_flip) ||
      (problem.kind.quantizes_groups && !geometry.holds_groups)) {
    throw std::logic_error("the config " + config_name(config) + " was chosen for another GEMM");
  }
  GemmParams params{};
  describe_weights(launch.weights, params);
  describe_epilogue(launch, params);
  params.channels = static_cast<int32_t>(launch.out.columns);
  params.tokens = launch.tokens;
  params.route = launch.route;
  params.token_rows = static_cast<uint32_t>(launch.token_rows);
  params.chunks = static_cast<int32_t>(problem.chunks);

  const int64_t token_tiles = uniform
                                  ? launch.out.batches * divide_up(launch.out.rows, config.tokens)
                                  : launch.tiles.capacity;
  const int64_t channel_tiles = divide_up(problem.channels, geometry.channels);
  if (token_tiles * channel_tiles >= INT32_MAX || channel_tiles > kMostChannelTiles) {
    throw std::invalid_argument("the problem has too many tiles; split it into several calls");
  }
  params.tiles = launch.tiles;
  params.tiles.capacity = static_cast<int32_t>(token_tiles);
  params.uniform_rows = static_cast<int32_t>(launch.out.rows);
  params.channel_tiles = static_cast<int32_t>(channel_tiles);

  describe_schedule(launch, config, params);
  params.fetches_lines = fetches_lines(launch, config, geometry);

  const int64_t clusters =
      std::clamp<int64_t>(resident_clusters(config, plan.sms()), 1,
                          token_tiles * channel_tiles / config.cluster_tiles());
  const int64_t blocks = clusters * config.cluster_blocks();
  describe_overlap(plan, launch, config, blocks * geometry.weight_stage_bytes, params);
  plan.add(kernel_name(problem.kind, config),
           {blocks, geometry.threads, geometry.shared_bytes, config.cluster_blocks()}, params,
           plan.card().hopper ? weight_maps(launch.weights, geometry, params.fetches_lines)
                              : std::vector<MapField>());
}

uint32_t announcements(const GemmLaunch& launch, const TileConfig& config) {
  const GemmGeometry geometry({.activation = launch.activation.kind}, config);
  return static_cast<uint32_t>(divide_up(launch.out.columns, geometry.channels) *
                               config.warpgroups * config.split);
}

}  // namespace narrowmm::cuda
