// The arguments of each call. A new option is a field of its struct and a row here.
#include "core/limits.h"
#include "numerics/activations/activation_list.h"
#include "numerics/addressing.h"
#include "numerics/formats/format_list.h"
#include "numerics/routing/methods.h"
#include "ops/options.h"

namespace narrowmm::ops {
namespace {

using enum Access;
using enum Leading;

template <class Enum, int kCount>
constexpr auto names_of(auto info_of) {
  std::array<const char*, kCount> names{};
  for (int value = 0; value < kCount; ++value) names[value] = info_of(Enum{value}).name;
  return names;
}

constexpr auto kAllFormatNames = names_of<Format, formats::kFormatCount>(formats::format_info);
constexpr auto kActivationNames =
    names_of<ActivationKind, formats::kActivationCount>(formats::activation_info);
constexpr auto kMethodNames = names_of<RoutingMethod, formats::kMethodCount>(formats::method_info);
constexpr std::array kStageNames = {"sum", "experts", "router"};

void walk_gemm_options(GemmOptions& given, Options& options) {
  options.scope = Scope::kSetting;
  options.flag("batch_invariant", given.batch_invariant);
  options.flag("fast_accum", given.fast_accum);
  options.scope = Scope::kCall;
  options.text("config", given.config);
}

void walk_ids(Choices& choices, int64_t count, Options& options) {
  options.items("ids", choices.ids, choices.wide_ids ? Item::kInt64 : Item::kInt32, count, kRead);
}

// They are indexed by stored row.
void walk_row_vector(const char* name, Vector& vector, const Matrix& weights, Options& options) {
  options.vector(name, vector, weights.batches, formats::stored_rows(weights));
}

void walk_activation(Activation& activation, int64_t batches, Options& options) {
  options.scope = Scope::kSetting;
  options.choice("activation", activation.kind, kActivationNames);
  options.scope = Scope::kInternal;
  options.numbers("alpha", activation.alpha, batches);
  options.numbers("beta", activation.beta, batches);
  options.numbers("limit", activation.limit, batches);
  options.numbers("activation_input_scale", activation.input_scale, batches);
}

void walk_routing(Routing& routing, Options& options) {
  options.choice("method", routing.method, kMethodNames);
  options.count("top_k", routing.top_k, {1, kMaxTopK});
  options.count("groups", routing.groups, {1, kMaxExperts});
  options.count("top_groups", routing.top_groups, {1, kMaxExperts});
  options.number("routing_scale", routing.scale);
}

}  // namespace

const Names kFormatNames = kAllFormatNames;

void walk_sizes(GemmArgs& args, Options& options) {
  options.matrix("w", args.up.weights, kWeights, kRead);
  const bool dense = args.batches.kind == BatchKind::kUniform && args.up.weights.batches == 1;
  options.matrix("x", args.x, dense ? kRows : kBatches, kRead);
  options.matrix("out", args.out, dense ? kRows : kBatches, kWritten);
  options.scope = Scope::kCall;
  options.matrix("gate", args.gate.weights, kWeights, kRead);
}

void walk_options(GemmArgs& args, Options& options) {
  const int64_t count = args.up.weights.batches;
  walk_activation(args.activation, count, options);
  walk_gemm_options(args.options, options);

  options.scope = Scope::kCall;
  walk_row_vector("bias", args.up.bias, args.up.weights, options);
  walk_row_vector("channel_scale", args.up.channel_scale, args.up.weights, options);
  walk_row_vector("gate_bias", args.gate.bias, args.up.weights, options);
  walk_row_vector("gate_channel_scale", args.gate.channel_scale, args.up.weights, options);
  options.numbers("output_scale", args.output_scale, count);
  if (args.x.batches == 1) {
    options.values("token_scale", args.token_scale, args.x.rows);
  } else {
    options.vector("token_scale", args.token_scale, args.x.batches, args.x.rows);
  }

  options.scope = Scope::kInternal;
  Batches& batches = args.batches;
  options.array("rows", batches.rows, count);
  options.count("row_alignment", batches.row_alignment, {1, kMaxTileRows});
  options.flag("shared_x", batches.shared_x);
  options.array("route", batches.route, args.out.rows);
  options.count("tile_rows", batches.tile_rows, {0, kMaxTileRows});
  options.array("tile_batch", batches.tile_batch, batches.max_tiles);
  options.array("tile_limit", batches.tile_limit, batches.max_tiles);
  options.array("live_tiles", batches.live_tiles, 1);
}

void walk_sizes(MoeArgs& args, Options& options) {
  options.matrix("gate", args.gate.weights, kWeights, kRead);
  options.matrix("up", args.up.weights, kWeights, kRead);
  options.matrix("down", args.down.weights, kWeights, kRead);
  options.choice("last_stage", args.last_stage, kStageNames);
  walk_routing(args.routing, options);

  options.scope = Scope::kCall;
  options.array("rows", args.masked_rows, args.up.weights.batches);
  const Leading leading = args.masked_rows == nullptr ? kRows : kBatches;
  options.matrix("x", args.x, leading, kRead);
  options.matrix("out", args.out, leading, kWritten);

  options.scope = Scope::kSetting;
  options.count("shared_experts", args.placement.shared_experts, {0, kMaxSharedExperts});
  options.count("expert_offset", args.placement.expert_offset, {0, kMaxExperts});
}

void walk_options(MoeArgs& args, Options& options) {
  const int64_t experts = args.up.weights.batches;
  const int64_t tokens = args.x.rows;
  const int64_t choices = tokens * args.routing.top_k;
  const int64_t slots = tokens * args.slots_per_token();
  walk_activation(args.activation, experts, options);
  walk_gemm_options(args.options, options);

  options.scope = Scope::kSetting;
  options.count("num_experts", args.placement.num_experts, {0, kMaxExperts});
  options.array("expert_map", args.placement.expert_map, args.placement.num_experts);
  options.matrix("router", args.router.weights, kRows, kRead);
  options.vector("router_bias", args.router.bias, 1, args.placement.num_experts);
  walk_row_vector("gate_bias", args.gate.bias, args.up.weights, options);
  walk_row_vector("up_bias", args.up.bias, args.up.weights, options);
  walk_row_vector("down_bias", args.down.bias, args.down.weights, options);
  if (Format* format = options.present("act_format", args.act_format)) {
    options.choice("act_format", *format, kFormatNames);
  }
  if (PerBatch* scale = options.present("input_scale", args.input_scale)) {
    options.numbers("input_scale", *scale, 1);
  }
  if (PerBatch* scale = options.present("intermediate_scale", args.intermediate_scale)) {
    options.numbers("intermediate_scale", *scale, experts);
  }
  options.numbers("expert_scale", args.down_output_scale, experts);
  options.flag("scale_on_input", args.scale_on_input);
  options.number("output_scale", args.output_scale);
  options.flag("fast_sum", args.fast_sum);
  options.flag("round_logits", args.round_logits);

  options.scope = Scope::kCall;
  options.matrix("logits", args.logits, kRows, kRead);
  walk_ids(args.choices, choices, options);
  options.values("weights", args.choices.weights, choices);
  options.array("padding", args.padding, tokens);
  options.array("chosen_ids", args.chosen_ids, choices);
  options.array("chosen_weights", args.chosen_weights, choices);
  options.matrix("gate_addend", args.gate_addend, kRows, kRead);
  options.matrix("up_addend", args.up_addend, kRows, kRead);
  options.matrix("saved_gate", args.saved_gate, kRows, kWritten);
  options.matrix("saved_up", args.saved_up, kRows, kWritten);
  options.matrix("saved_intermediate", args.saved_intermediate, kRows, kWritten);

  options.scope = Scope::kInternal;
  options.vector("routing_bias", args.routing.bias, 1, args.placement.num_experts);
  options.flag("packed_ids", args.choices.packed);
  options.values("token_scale", args.token_scale, tokens);
  options.flag("quantize_intermediate", args.quantize_intermediate);
  walk_row_vector("gate_channel_scale", args.gate.channel_scale, args.up.weights, options);
  walk_row_vector("up_channel_scale", args.up.channel_scale, args.up.weights, options);
  walk_row_vector("down_channel_scale", args.down.channel_scale, args.down.weights, options);
  options.numbers("up_output_scale", args.up_output_scale, experts);
  options.array("slot_to_row", args.slot_to_row, slots);
  options.array("slot_weights", args.slot_weights, slots);
}

void walk_options(RouteArgs& args, Options& options) {
  options.matrix("logits", args.logits, kRows, kRead);
  walk_routing(args.routing, options);
  options.vector("routing_bias", args.routing.bias, 1, args.logits.columns);
  options.array("ids", args.ids, args.logits.rows * args.routing.top_k);
  options.array("weights", args.weights, args.logits.rows * args.routing.top_k);
}

void walk_sizes(SortArgs& args, Options& options) {
  Placement& placement = args.placement;
  options.count("local_experts", placement.local_experts, {1, kMaxExperts});
  options.count("shared_experts", placement.shared_experts, {0, kMaxSharedExperts});
  options.count("expert_offset", placement.expert_offset, {0, kMaxExperts});
}

void walk_options(SortArgs& args, Options& options) {
  Placement& placement = args.placement;
  SortedSlots& out = args.out;
  options.count("num_experts", placement.num_experts, {1, kMaxExperts});
  options.count("tile_rows", out.tile_rows, {1, kMaxTileRows});
  options.flag("packed_ids", args.choices.packed);
  walk_ids(args.choices, args.tokens * args.top_k, options);
  options.array("expert_map", placement.expert_map, placement.num_experts);

  const int64_t experts = placement.local_experts + placement.shared_experts;
  const int64_t slots = args.tokens * (args.top_k + placement.shared_experts);
  const int64_t tiles = max_tiles(slots, experts, out.tile_rows);
  options.array("counts", out.counts, experts);
  options.array("slot_to_row", out.slot_to_row, slots);
  options.array("row_to_slot", out.row_to_slot, tiles * out.tile_rows);
  options.array("route", out.route, tiles * out.tile_rows);
  options.array("tile_batch", out.tile_batch, tiles);
  options.array("tile_limit", out.tile_limit, tiles);
  options.array("live_tiles", out.live_tiles, 1);
  options.array("padded_rows", out.padded_rows, 1);
}

void walk_options(FinalizeArgs& args, Options& options) {
  options.matrix("rows", args.rows, kRows, kRead);
  options.matrix("out", args.out, kRows, kWritten);
  options.array("slot_to_row", args.slot_to_row, args.out.rows * args.slots_per_token);
  options.values("weights", args.weights, args.out.rows * args.slots_per_token);
}

void walk_options(GemmBackwardArgs& args, Options& options) {
  options.matrix("w", args.up.weights, kWeights, kRead);
  walk_row_vector("channel_scale", args.up.channel_scale, args.up.weights, options);
  options.matrix("gradient", args.gradient, kBatches, kRead);
  options.matrix("out", args.out, kBatches, kWritten);
  options.flag("batch_invariant", args.batch_invariant);
  options.count("slab_bytes", args.slab_bytes, {0, INT32_MAX});
}

void walk_options(ActivationBackwardArgs& args, Options& options) {
  options.matrix("gate_values", args.gate, kBatches, kRead);
  options.matrix("up_values", args.up, kBatches, kRead);
  options.matrix("gradient", args.gradient, kBatches, kRead);
  options.matrix("out", args.out, kBatches, kWritten);
  walk_activation(args.activation, args.up.batches, options);
  options.numbers("output_scale", args.output_scale, args.up.batches);
}

void walk_options(RouteBackwardArgs& args, Options& options) {
  options.matrix("logits", args.logits, kRows, kRead);
  walk_routing(args.routing, options);
  const int64_t tokens = args.logits.rows;
  options.array("ids", args.ids, tokens * args.routing.top_k);
  options.array("gradient", args.gradient, tokens * args.routing.top_k);
  options.array("out", args.out, tokens * args.logits.columns);
}

void walk_sizes(MoeBackwardArgs& args, Options& options) { table_of(args.layer)(options); }

void walk_options(MoeBackwardArgs& args, Options& options) {
  const int64_t slots = args.layer.x.rows * args.layer.slots_per_token();
  options.matrix("gradient", args.gradient, kRows, kRead);
  options.matrix("intermediate_gradient", args.intermediate_gradient, kRows, kRead);
  options.array("input_weights", args.input_weights, slots);
  options.count("slab_bytes", args.slab_bytes, {0, INT32_MAX});
  options.matrix("sums_gradient", args.sums_gradient, kRows, kWritten);
  options.matrix("x_gradient", args.x_gradient, kRows, kWritten);
  options.array("input_weights_gradient", args.input_weights_gradient, slots);
  options.array("slot_weights_gradient", args.slot_weights_gradient, slots);
}

}  // namespace narrowmm::ops
