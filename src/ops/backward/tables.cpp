#include "ops/backward/tables.h"

namespace narrowmm::ops {

using enum Access;
using enum Leading;

void walk_backward(GemmBackwardArgs& args, Options& options) {
  options.matrix("w", args.up.weights, kWeights, kRead);
  walk_row_vector("channel_scale", args.up.channel_scale, args.up.weights, options);
  options.matrix("gradient", args.gradient, kBatches, kRead);
  options.matrix("out", args.out, kBatches, kWritten);
  options.flag("batch_invariant", args.batch_invariant);
  options.count("slab_bytes", args.slab_bytes, {0, INT32_MAX});
}

void walk_backward(ActivationBackwardArgs& args, Options& options) {
  options.matrix("gate_values", args.gate, kBatches, kRead);
  options.matrix("up_values", args.up, kBatches, kRead);
  options.matrix("gradient", args.gradient, kBatches, kRead);
  options.matrix("out", args.out, kBatches, kWritten);
  walk_activation(args.activation, args.up.batches, options);
  options.numbers("output_scale", args.output_scale, args.up.batches);
}

void walk_backward(RouteBackwardArgs& args, Options& options) {
  options.matrix("logits", args.logits, kRows, kRead);
  walk_routing(args.routing, options);
  const int64_t tokens = args.logits.rows;
  options.array("ids", args.ids, tokens * args.routing.top_k);
  options.array("gradient", args.gradient, tokens * args.routing.top_k);
  options.array("out", args.out, tokens * args.logits.columns);
}

void walk_backward(MoeBackwardArgs& args, Options& options) {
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
