// Checks of what a layer takes and gives besides its tokens, experts and routing.
#include <algorithm>

#include "ops/checks.h"

namespace narrowmm::ops {
namespace {

constexpr const char* kMoe = "moe";

bool takes_slots(const MoeArgs& args) {
  return args.padding != nullptr || args.chosen_ids != nullptr || args.chosen_weights != nullptr ||
         args.opens_activation();
}

void check_router(const MoeArgs& args) {
  const Matrix& weights = args.router.weights;
  if (args.last_stage == LastStage::kRouter && !args.uses_router()) {
    refuse(kMoe, "last_stage is the router, expected one, and no logits, ids or rows");
  }
  if (args.last_stage == LastStage::kRouter &&
      (takes_slots(args) || !args.options.config.empty())) {
    refuse(kMoe, "padding, config and what is given by slot have no effect on the router alone");
  }
  if (weights.columns == 0 || args.masked_rows != nullptr) return;
  check_float_view({kMoe, "router"}, weights);
  check_shape({kMoe, "router"}, weights, 1, args.placement.num_experts, args.x.columns,
              "[num_experts, H]");
  if (args.router.channel_scale.data != nullptr) {
    refuse(kMoe, "the router has a channel_scale, expected only weights and a bias");
  }
  if (args.uses_router() && args.last_stage != LastStage::kRouter) {
    const Matrix logits{.format = Format::kFp32,
                        .rows = args.x.rows,
                        .columns = weights.rows,
                        .row_stride_bytes = weights.rows * 4};
    check_routing(kMoe, args.routing, logits);
  }
}

void check_masked(const MoeArgs& args) {
  if (takes_slots(args) || args.last_stage != LastStage::kSum) {
    refuse(kMoe,
           "padding, chosen ids and weights, addends, saved values and last_stage have no effect "
           "with rows, which bring no choices");
  }
  if (args.output_scale != 1 &&
      (args.placement.shared_experts != 0 || args.down_output_scale.values != nullptr)) {
    refuse(
        kMoe,
        "output_scale is {}, expected 1 with rows if the layer has shared_experts or a tensor as "
        "expert_scale; scale the routing weights instead",
        args.output_scale);
  }
}

void check_by_slot(const MoeArgs& args, const char* name, const Matrix& matrix, bool of_gate) {
  if (matrix.columns == 0) return;
  if (of_gate && !is_gated(args.activation.kind)) {
    refuse(kMoe, "{} has no effect, as the activation is not gated", name);
  }
  check_float_view({kMoe, name}, matrix);
  check_shape({kMoe, name}, matrix, 1, args.x.rows * args.slots_per_token(), args.up.weights.rows,
              "[tokens * (top_k + shared_experts), I]");
}

void check_out(const MoeArgs& args) {
  const Matrix& out = args.out;
  const Name name{kMoe, "out"};
  const int64_t columns = std::min(out.columns, args.x.columns);
  check_float_view(name, out);
  if (args.last_stage != LastStage::kExperts &&
      (args.slot_to_row != nullptr || args.slot_weights != nullptr)) {
    refuse(kMoe, "slot_to_row and slot_weights have no effect unless last_stage is experts");
  }
  if (args.last_stage == LastStage::kRouter) {
    if (out.format != Format::kFp32) {
      refuse(kMoe, "out is {}, expected fp32 for the router's logits", name_of(out.format));
    }
    check_shape(name, out, 1, args.x.rows, args.placement.num_experts,
                "the router's logits are [T, num_experts]");
  } else if (args.last_stage == LastStage::kExperts) {
    check_shape(name, out, 1, std::max(out.rows, args.x.rows * args.slots_per_token()), columns,
                "a row for each slot, and at most H columns");
  } else {
    check_shape(name, out, args.x.batches, args.x.rows, columns,
                "the rows of x, and at most H columns");
  }
}

}  // namespace

const char* obstacle_to_router(const MoeArgs& args) {
  if (!is_float(args.x.format)) return "x is quantised";
  return args.token_scale.data != nullptr ? "x has a token_scale" : nullptr;
}

void check_layer_extras(const MoeArgs& args) {
  if (args.fast_sum && args.options.batch_invariant) {
    refuse(kMoe, "batch_invariant cannot be kept with fast_sum, expected one of the two");
  }
  if (args.masked_rows != nullptr) check_masked(args);
  check_router(args);
  check_by_slot(args, "gate_addend", args.gate_addend, true);
  check_by_slot(args, "up_addend", args.up_addend, false);
  check_by_slot(args, "saved_gate", args.saved_gate, true);
  check_by_slot(args, "saved_up", args.saved_up, false);
  check_by_slot(args, "saved_intermediate", args.saved_intermediate, false);
  check_out(args);
}

}  // namespace narrowmm::ops
