// Plans routing and sorting, alone and as a layer's first step.
#include <algorithm>
#include <bit>
#include <cmath>

#include "cuda/kernels/route/dispatch_params.h"
#include "cuda/plan/backend.h"
#include "cuda/plan/steps/support.h"
#include "numerics/routing/methods.h"

namespace narrowmm::cuda {

using namespace stages;
using namespace support;

namespace {

constexpr int kLanes = 32;
constexpr int kBlockWarps = kDispatchThreads / kLanes;
constexpr int kLaneCapacities[] = {1, 2, 4, 8, 12, 16, 20, 24, 28, 32};
constexpr int kMostSlotsInOneLaunch = 2048;
constexpr int64_t kMostShares = 128;
constexpr int64_t kMostTokensBesideSorting = 1024;

// Each group takes a power of two of lanes, which share its experts evenly.
SlotSource routed_source(const Routing& routing, const Matrix& logits, const Placement& placement) {
  SlotSource source{.tokens = static_cast<int32_t>(logits.rows),
                    .routing = routing,
                    .rule = formats::routing_rule(routing),
                    .logits = logits.data,
                    .logit_stride_bytes = logits.row_stride_bytes,
                    .logit_format = logits.format,
                    .placement = placement};
  const unsigned lanes = std::bit_floor(static_cast<unsigned>(kLanes / source.routing.groups));
  source.group_size = placement.num_experts / source.routing.groups;
  if (lanes > 0) {
    source.group_lanes = static_cast<int32_t>(lanes);
    source.lane_experts = static_cast<int32_t>(divide_up(source.group_size, lanes));
  }
  return source;
}

SlotSource given_source(int64_t tokens, int32_t top_k, const Choices& choices,
                        const Placement& placement) {
  return {.tokens = static_cast<int32_t>(tokens),
          .routing = {.top_k = top_k},
          .choices = choices,
          .placement = placement};
}

bool is_routed(const SlotSource& source) { return source.group_size > 0; }

bool outgrows_registers(const SlotSource& source) {
  return source.group_lanes == 0 || source.lane_experts > std::ranges::max(kLaneCapacities);
}

StageType router_type(const SlotSource& source) {
  const Routing& routing = source.routing;
  const int ranked = static_cast<int>(source.rule.ranked);
  if (outgrows_registers(source)) return stage_type("StreamingRouter", ranked);
  const int* capacity = std::ranges::lower_bound(kLaneCapacities, source.lane_experts);
  const uintptr_t address_bits = reinterpret_cast<uintptr_t>(source.logits) |
                                 reinterpret_cast<uintptr_t>(routing.bias.data) |
                                 static_cast<uintptr_t>(source.logit_stride_bytes);
  const bool full = *capacity * kLanes == source.placement.num_experts &&
                    (*capacity < 4 || address_bits % 16 == 0);
  return stage_type("RegisterRouter", *capacity, source.group_lanes, full, ranked);
}

bool takes_one_launch(const Plan& plan, const SlotSource& source) {
  const int64_t tokens = row_bucket(source.tokens);
  return tokens <= kBlockWarps * plan.card().cluster_blocks &&
         tokens * source.slots_per_token() <= kMostSlotsInOneLaunch;
}

// Routing is bound by the instructions that an SM can issue, so a warp per scheduler is quickest.
// That repays a cluster's slower barrier from about three warps per scheduler.
int routing_blocks(const Plan& plan, const SlotSource& source) {
  if (!is_routed(source) || source.tokens <= 8) return 1;
  const auto blocks = std::bit_ceil(static_cast<unsigned>(divide_up(source.tokens, 4)));
  return std::min(static_cast<int>(blocks), plan.card().cluster_blocks);
}

// About what DRAM delivers before the first GEMM starts. A wrong guess costs no time.
FirstExperts first_experts(const Plan& plan, const MoeArgs& args) {
  constexpr int64_t kBytes = 10 << 20;
  const Matrix& up = args.up.weights;
  const Matrix& gate = args.gate.weights;
  const int64_t matrix_pieces = dense_bytes(up) / FirstExperts::kPieceBytes;
  if (!plan.card().hopper || matrix_pieces == 0) return {};
  const bool apart = is_gated(args.activation.kind) && gate.data != up.data &&
                     gate.batch_stride_bytes == up.batch_stride_bytes &&
                     dense_bytes(gate) == dense_bytes(up);
  const uint32_t matrices = apart ? 2 : 1;
  return {up.data,
          apart ? gate.data : nullptr,
          up.batch_stride_bytes,
          matrices,
          static_cast<uint32_t>(matrix_pieces),
          static_cast<uint32_t>(
              std::min(kBytes / FirstExperts::kPieceBytes, up.batches * matrices * matrix_pieces))};
}

// One SM asks for only so many bytes at a time. `more` is a further share of the first pieces.
int64_t prefetching_blocks(const Plan& plan, const FirstExperts& first, double more = 0) {
  return first.pieces == 0 ? 0 : std::lround(plan.sms() * (1 + more) / 2);
}

// For each local slot of `blocks` tokens, so that they fetch `pieces` in all.
uint32_t slot_pieces(double pieces, const SlotSource& source, int64_t blocks) {
  constexpr double kMostPieces = 256;
  const double slots = source.routing.top_k * local_share(source.placement) * blocks;
  return slots > 0 ? static_cast<uint32_t>(std::lround(std::min(pieces / slots, kMostPieces))) : 0;
}

// Enough to repay a quantiser that waits for the routing, and leaves them out.
bool many_tokens_go_elsewhere(const MoeArgs& args) {
  const Placement& placement = args.placement;
  const double elsewhere = 1 - local_share(placement);
  return row_bucket(args.x.rows) > kMostTokensBesideSorting && placement.shared_experts == 0 &&
         elsewhere > 0 && std::pow(elsewhere, args.routing.top_k) > 0.3;
}

// Those that quantise the tokens in a kernel that routes or sorts.
struct SpareBlocks {
  StageType quantizer = nullptr;
  QuantizeParams params{};
  int64_t count = 0;
};

SpareBlocks spare_blocks(const Plan& plan, const std::optional<QuantizeJob>& job, int threads) {
  if (!job) return {stage_type("NoQuantizer")};
  const int64_t wanted =
      job->block_per_row ? job->params.in.rows : divide_up(job->threads, threads);
  return {job->quantizer, job->params, std::min<int64_t>(wanted, 2 * plan.sms())};
}

void add_few_tokens(Plan& plan, const SlotSource& source, const SortedRows& out,
                    const std::optional<QuantizeJob>& quantize, const FirstExperts& first) {
  FewTokensParams params{source, out, routing_blocks(plan, source)};
  params.first_experts = first;
  const int cluster = params.routing_blocks;
  params.block_tokens = static_cast<int32_t>(divide_up(source.tokens, cluster));
  const int slots = source.tokens * source.slots_per_token();
  // A thread for each expert and each slot sorts in one pass.
  const int least_threads =
      std::max({params.block_tokens * kLanes, quantize ? quantize->block_threads : 0,
                slots > kLanes ? std::max(slots, source.batches()) : 0});
  const int threads = least_threads > kRowThreads ? kDispatchThreads : kRowThreads;
  const SpareBlocks spare = spare_blocks(plan, quantize, threads);
  params.tokens = spare.params;
  const bool needs_no_sort = source.tokens == 1 && is_routed(source) &&
                             source.placement.expert_map == nullptr &&
                             source.slots_per_token() <= kLanes;
  // The chosen experts make up for the first ones that get no token.
  const double missed =
      needs_no_sort ? 0 : 1 - chance_of_a_token(source.routing, source.placement, source.tokens);
  constexpr int kEnoughBlocks = 32;
  // Every further block makes the first GEMM's start less evenly over the SMs.
  const int64_t spares = spare.count >= kEnoughBlocks
                             ? spare.count
                             : std::max(spare.count, prefetching_blocks(plan, first, missed));
  params.quantizing_blocks = static_cast<int32_t>(spare.count);
  params.first_experts.slot_pieces =
      slot_pieces(first.pieces * missed, source, spares - spare.count);
  const auto shared_bytes =
      static_cast<int>(slots * sizeof(Slot) + source.batches() * sizeof(int32_t));
  constexpr const char* kHeader = "cuda/kernels/route/dispatch_few.cuh";
  plan.add(needs_no_sort
               ? stage_kernel(kHeader, "dispatch_one_kernel", router_type(source), spare.quantizer)
               : stage_kernel(kHeader, "dispatch_few_kernel", slots_type(source), spare.quantizer),
           {(1 + divide_up(spares, cluster)) * cluster, threads, shared_bytes, cluster}, params);
}

void add_many_tokens(Plan& plan, ManyTokensParams& params, const KernelName& placing_kernel,
                     int64_t more_blocks = 0) {
  const SlotSource& source = params.source;
  const int64_t most_shares =
      std::clamp<int64_t>(divide_up(source.tokens, kBlockWarps), 1, kMostShares);
  Shares& shares = params.shares;
  shares.tokens = std::max(static_cast<int32_t>(divide_up(source.tokens, most_shares)), 1);
  const int64_t experts = std::max(source.batches(), 1);
  shares.paired = int64_t{source.tokens} * source.slots_per_token() <= UINT16_MAX;
  shares.words = static_cast<int32_t>(divide_up(experts, 4 << shares.paired) * 4);
  shares.counts = plan.scratch<uint32_t>(most_shares * divide_up(experts, 4) * 4);
  const int64_t blocks = std::max<int64_t>(divide_up(source.tokens, shares.tokens), 1);
  shares.count = static_cast<int32_t>(blocks);
  shares.slices = std::clamp(
      std::min(kDispatchThreads / (shares.words / 4), static_cast<int>(blocks / 4)), 1, kLanes);
  const int count_bytes = shares.words * static_cast<int>(sizeof(uint32_t));
  const auto cursor_bytes = static_cast<int>(experts * sizeof(int32_t));
  plan.add(stage_kernel("cuda/kernels/route/dispatch_many.cuh", "count_slots_kernel",
                        slots_type(source)),
           {blocks + prefetching_blocks(plan, params.first_experts), kDispatchThreads, count_bytes},
           params);
  plan.add(placing_kernel,
           {blocks + more_blocks, kDispatchThreads, 2 * (count_bytes + cursor_bytes)}, params);
}

void plan_sort(Plan& plan, const SortArgs& args) {
  Choices ids = args.choices;
  ids.weights = {};
  ManyTokensParams params{.source = given_source(args.tokens, args.top_k, ids, args.placement),
                          .out = {.slot_to_row = args.out.slot_to_row},
                          .padded = args.out};
  const int64_t slots = args.tokens * params.source.slots_per_token();

  params.out.tiles.capacity =
      static_cast<int32_t>(max_tiles(slots, params.source.batches(), args.out.tile_rows));
  add_many_tokens(
      plan, params,
      stage_kernel("cuda/kernels/route/sort_slots.cuh", "sort_slots_kernel", kDispatchThreads));
}

}  // namespace

StageType support::slots_type(const SlotSource& source) {
  return is_routed(source) ? stage_type("RoutedSlots", router_type(source))
                           : stage_type("GivenSlots");
}

bool support::routes_from_memory(const MoeArgs& args) {
  return outgrows_registers(routed_source(args.routing, args.logits, args.placement));
}

SlotSource support::slot_source(const MoeArgs& args, const Matrix& logits) {
  SlotSource source = logits.columns == 0
                          ? given_source(0, args.routing.top_k, args.choices, args.placement)
                          : routed_source(args.routing, logits, args.placement);
  source.tokens = static_cast<int32_t>(args.x.rows);
  source.padding = args.padding;
  source.chosen_ids = args.chosen_ids;
  source.chosen_weights = args.chosen_weights;
  return source;
}

Dispatch plan_dispatch(Plan& plan, const MoeArgs& args, const Matrix& logits,
                       const TokenRecipe& recipe, int token_tile) {
  const SlotSource source = slot_source(args, logits);
  // A caller who sees the rows sees their order, so that must not depend on which thread is first.
  const bool shown = args.last_stage == LastStage::kExperts;
  const int64_t slots = args.x.rows * source.slots_per_token();
  const SortedRows out{.slot_to_row = shown ? args.slot_to_row : plan.scratch<int32_t>(slots),
                       .slot_weights = shown ? args.slot_weights : plan.scratch<float>(slots),
                       .row_to_token = plan.scratch<int32_t>(slots),
                       .row_batch = plan.scratch<int32_t>(slots),
                       .row_weights = args.scale_on_input ? plan.scratch<float>(slots) : nullptr,
                       .total = plan.scratch<int32_t>(1),
                       .tiles = reserve_tiles(plan, slots, source.batches(), token_tile),
                       .token_tile = token_tile,
                       .output_scale = args.output_scale,
                       .routed_experts = args.placement.local_experts,
                       .token_scale = args.token_scale,
                       .row_targets = args.fast_sum ? plan.scratch<RowTarget>(slots) : nullptr};
  TokenJob tokens = make_token_job(plan, args.x, recipe);
  if (!shown && takes_one_launch(plan, source)) {
    add_few_tokens(plan, source, out, tokens.quantize, first_experts(plan, args));
    tokens.quantize.reset();
  } else {
    // Spare blocks save a launch, but a kernel of its own is quicker with many tokens.
    std::optional<QuantizeJob> beside;
    if (tokens.quantize && tokens.quantize->block_threads != 0 &&
        row_bucket(source.tokens) <= kMostTokensBesideSorting) {
      beside.swap(tokens.quantize);
    }
    const SpareBlocks spare = spare_blocks(plan, beside, kDispatchThreads);
    ManyTokensParams params{.source = source,
                            .out = out,
                            .tokens = spare.params,
                            .in_order = shown,
                            .first_experts = first_experts(plan, args)};
    if (tokens.quantize && many_tokens_go_elsewhere(args)) {
      params.releases_late = true;
      tokens.quantize->params.slots = out.slot_to_row;
      tokens.quantize->params.slots_per_row = source.slots_per_token();
    }
    add_many_tokens(
        plan, params,
        stage_kernel("cuda/kernels/route/dispatch_many.cuh", "place_slots_kernel", spare.quantizer),
        spare.count);
  }
  add_tokens(plan, tokens, LaunchOrder::kWaitLast);
  return {.tokens = tokens.operand,
          .tiles = out.tiles,
          .row_to_token = out.row_to_token,
          .slot_to_row = out.slot_to_row,
          .slot_weights = out.slot_weights,
          .row_weights = out.row_weights,
          .live = {.total = out.total, .row_batch = out.row_batch},
          .row_targets = out.row_targets};
}

void route(const Context& context, const Routing& routing, const Matrix& logits, int32_t* ids,
           float* weights) {
  constexpr int kRouteWarps = 4;
  const Placement all{.num_experts = static_cast<int32_t>(logits.columns)};
  const RouteParams params{routed_source(routing, logits, all), ids, weights};
  Plan plan(context);
  plan.add(stage_kernel("cuda/kernels/route/slots.cuh", "route_kernel", slots_type(params.source)),
           {divide_up(logits.rows, kRouteWarps), kRouteWarps * kLanes}, params);
  plan.run();
}

int64_t sort_workspace_bytes(const Context& context, const SortArgs& args) {
  Plan plan(context);
  plan_sort(plan, args);
  return plan.scratch_bytes();
}

void sort_slots(const Context& context, const SortArgs& args, Workspace workspace) {
  Plan plan(context);
  plan_sort(plan, args);
  plan.run(workspace);
}

}  // namespace narrowmm::cuda
