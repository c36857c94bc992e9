// A layer's backward, the same on both backends:
//
//   sort -> times down -> through the activation -> times gate and up -> sum for each token
//
// A routing weight's gradient is the dot product of what it multiplied and that value's gradient.
#include <algorithm>

#include "ops/backward/checks.h"
#include "ops/backward/slabs.h"
#include "ops/checks.h"
#include "ops/options.h"

namespace narrowmm {
namespace {

using namespace ops;

constexpr const char* kFunction = "moe_backward";

bool reaches_tokens(const MoeBackwardArgs& args) {
  return args.x_gradient.columns != 0 || args.input_weights_gradient != nullptr;
}

void check_layer(const MoeArgs& layer) {
  const Matrix& up = layer.up.weights;
  if (layer.masked_rows != nullptr) refuse(kFunction, "the layer has rows, expected choices");
  check_activation(kFunction, layer.activation);
  check_not_flat({kFunction, "up"}, up);
  if (is_gated(layer.activation.kind)) {
    check_shape({kFunction, "gate"}, layer.gate.weights, up.batches, up.rows, up.columns,
                "gate and up have one shape");
  } else if (layer.gate.weights.rows != 0) {
    refuse(kFunction, "gate has no effect, as the activation is not gated");
  }
  check_shape({kFunction, "down"}, layer.down.weights, up.batches, up.columns, up.rows,
              "up is [E, I, H] and down is [E, H, I]");
  const Placement& placement = layer.placement;
  check_placement(kFunction, placement, layer.x.rows, layer.routing.top_k);
  check_range({kFunction, "the number of local and shared experts"},
              placement.local_experts + placement.shared_experts, up.batches, up.batches);
}

// Returns whether there is anything to do.
bool check_backward(const Context& context, const MoeBackwardArgs& args) {
  const MoeArgs& layer = args.layer;
  check_context(kFunction, context);
  check_values(kFunction, table_of(args));
  check_layer(layer);
  const int64_t tokens = layer.x.rows;
  const int64_t hidden = layer.up.weights.columns;
  const int64_t channels = layer.up.weights.rows;
  const int64_t gate_channels = layer.gate.weights.rows;
  const auto by_token = [&](const char* name, const Matrix& matrix, int64_t columns) {
    check_floats({kFunction, name}, matrix, 1, tokens, columns, "a row for each token");
  };
  const auto by_slot = [&](const char* name, const Matrix& matrix, int64_t columns) {
    check_floats({kFunction, name}, matrix, 1, tokens * layer.slots_per_token(), columns,
                 "a row for each slot");
  };
  check_bf16({kFunction, "gradient"}, args.gradient);
  by_token("gradient", args.gradient, std::clamp<int64_t>(args.gradient.columns, 1, hidden));
  if (args.sums_gradient.columns != 0 || reaches_tokens(args)) {
    check_bf16({kFunction, "sums_gradient"}, args.sums_gradient);
    by_slot("sums_gradient", args.sums_gradient, gate_channels + channels);
    by_slot("saved_up", layer.saved_up, channels);
    if (gate_channels != 0) by_slot("saved_gate", layer.saved_gate, channels);
  }
  if (args.intermediate_gradient.columns != 0) {
    by_slot("intermediate_gradient", args.intermediate_gradient, channels);
  }
  if (args.x_gradient.columns != 0) by_token("x_gradient", args.x_gradient, hidden);
  if (args.input_weights_gradient != nullptr) by_token("x", layer.x, hidden);
  if (args.slot_weights_gradient != nullptr) {
    check_floats({kFunction, "the layer's out"}, layer.out, 1, layer.out.rows,
                 args.gradient.columns, "the experts' outputs are as wide as the gradient");
  }
  return tokens != 0;
}

// What leads from the output's gradient to sums_gradient and beyond, with its scratch.
class Chain {
 public:
  Chain(const Context& context, const MoeBackwardArgs& args, cpu::Arena& arena)
      : context_(context), args_(args), layer_(args.layer) {
    const Matrix& up = layer_.up.weights;
    const int64_t slots = layer_.x.rows * layer_.slots_per_token();
    const auto indices = [&](int64_t count) { return arena.take<int32_t>(count); };
    sort_ = {.tokens = layer_.x.rows,
             .top_k = layer_.routing.top_k,
             .choices = layer_.chosen_ids != nullptr ? Choices{layer_.chosen_ids} : layer_.choices,
             .placement = layer_.placement,
             .out = {1, indices(up.batches), indices(slots), indices(slots), indices(slots),
                     indices(slots), indices(slots), indices(1), indices(1)}};
    // The first result has been used up when the second is written.
    const int64_t width = reaches_tokens(args) ? std::max(up.rows, up.columns) : up.rows;
    intermediate_ = token_rows_ = take_aligned(arena, 1, slots, width);
    intermediate_.columns = up.rows;
    token_rows_.columns = up.columns;
    scratch_.bytes = std::max({sort_workspace_bytes(context, sort_), down().workspace_bytes(),
                               reaches_tokens(args) ? gate_and_up().workspace_bytes() : 0});
    scratch_.data = arena.take<std::byte>(scratch_.bytes);
  }

  void run() const {
    const SortedSlots& sorted = sort_.out;
    sort_slots(context_, sort_, scratch_);
    down().multiply(scratch_);
    const bool gated = is_gated(layer_.activation.kind);
    run_step(context_, formats::ActivationGradient{.activation = layer_.activation,
                                                   .output_scale = layer_.up_output_scale,
                                                   .gate = gated ? layer_.saved_gate : Matrix{},
                                                   .up = layer_.saved_up,
                                                   .gradient = intermediate_,
                                                   .out = args_.sums_gradient,
                                                   .slot_to_row = sorted.slot_to_row,
                                                   .row_batch = sorted.tile_batch,
                                                   .forward_rows = layer_.slot_to_row,
                                                   .slot_weights = layer_.slot_weights,
                                                   .expert_scale = layer_.down_output_scale,
                                                   .added_gradient = args_.intermediate_gradient});
    if (!reaches_tokens(args_)) return;
    gate_and_up().multiply(scratch_);
    const int32_t per_token = layer_.slots_per_token();
    if (args_.x_gradient.columns != 0) {
      finalize(
          context_,
          {token_rows_, per_token, sorted.slot_to_row, {args_.input_weights}, args_.x_gradient});
    }
    if (args_.input_weights_gradient != nullptr) {
      run_step(context_, formats::SlotDots{layer_.x, token_rows_, per_token, sorted.slot_to_row,
                                           args_.input_weights_gradient});
    }
  }

 private:
  Slabs slabs(const Projection& gate, const Projection& up, const Matrix& x, const int32_t* route,
              const Matrix& out) const {
    const Placement& placement = layer_.placement;
    const SlabProduct whole{
        .x = x,
        .out = out,
        .batch_invariant = layer_.options.batch_invariant,
        .counts = sort_.out.counts,
        .route = route,
        .tokens = layer_.x.rows,
        .chance = std::min(1.0 * layer_.slots_per_token() / placement.num_experts, 1.0)};
    return {context_, gate, up, whole, slab_budget(args_.slab_bytes, layer_.gate, layer_.up)};
  }
  Slabs down() const {
    return slabs({}, layer_.down, args_.gradient, sort_.out.route, intermediate_);
  }
  Slabs gate_and_up() const {
    return slabs(layer_.gate, layer_.up, args_.sums_gradient, sort_.out.row_to_slot, token_rows_);
  }

  const Context& context_;
  const MoeBackwardArgs& args_;
  const MoeArgs& layer_;
  SortArgs sort_;
  Matrix intermediate_;  // gradients, by sorted row
  Matrix token_rows_;
  Workspace scratch_;
};

int64_t chain_bytes(const Context& context, const MoeBackwardArgs& args) {
  cpu::Arena arena;
  if (args.sums_gradient.columns != 0) Chain(context, args, arena);
  return arena.bytes_needed();
}

}  // namespace

int64_t moe_backward_workspace_bytes(const Context& context, const MoeBackwardArgs& args) {
  return check_backward(context, args) ? chain_bytes(context, args) : 0;
}

void moe_backward(const Context& context, const MoeBackwardArgs& args, Workspace workspace) {
  check_runnable(kFunction, context);
  if (!check_backward(context, args)) return;
  const MoeArgs& layer = args.layer;
  check_pointer({kFunction, "slot_to_row"}, layer.slot_to_row, sizeof(int32_t));
  check_pointer({kFunction, "slot_weights"}, layer.slot_weights, sizeof(float));
  check_memory(kFunction, table_of(args), workspace);
  check_workspace_size(kFunction, workspace, chain_bytes(context, args));
  if (args.sums_gradient.columns != 0) {
    cpu::Arena arena(workspace);
    Chain(context, args, arena).run();
  }
  if (args.slot_weights_gradient != nullptr) {
    run_step(context, formats::SlotDots{args.gradient, layer.out, layer.slots_per_token(),
                                        layer.slot_to_row, args.slot_weights_gradient});
  }
}

}  // namespace narrowmm
