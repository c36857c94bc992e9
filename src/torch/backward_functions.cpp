// The backwards. They are few beside their work, so no plan of theirs is kept.
#include "torch/function.h"
#include "torch/sizes.h"

namespace narrowmm::pytorch {
namespace {

template <class Args>
Args read(Call& call) {
  Args args;
  call.require({"gradient", "out"});
  call.read_context();
  ops::walk_options(args, call);
  return args;
}

// What the forward wrote comes back as inputs, and so under other names.
void read_saved(Call& call, MoeArgs& layer) {
  const int64_t slots = layer.x.rows * layer.slots_per_token();
  const int32_t* rows = nullptr;
  const float* weights = nullptr;
  call.matrix("gate_values", layer.saved_gate, Leading::kRows, Access::kRead);
  call.matrix("up_values", layer.saved_up, Leading::kRows, Access::kRead);
  call.matrix("expert_rows", layer.out, Leading::kRows, Access::kRead);
  call.array("row_of_slot", rows, slots);
  call.array("weight_of_slot", weights, slots);
  layer.slot_to_row = const_cast<int32_t*>(rows);
  layer.slot_weights = const_cast<float*>(weights);
}

MoeBackwardArgs read_layer(Call& call) {
  MoeBackwardArgs args;
  MoeArgs& layer = args.layer;
  call.require({"gradient", "ids", "up", "down"});
  call.read_context();
  ops::walk_sizes(layer, call);
  size_placement(call, layer);
  if (call.has("ids")) {
    layer.routing.top_k = entries_per_token(call, "ids");
    layer.x.rows = call.tensor("ids").numel() / layer.routing.top_k;
  }
  ops::walk_options(layer, call);
  read_saved(call, layer);
  ops::walk_options(args, call);
  return args;
}

const Functions kFunctions = {
    runner("gemm_backward", read<GemmBackwardArgs>, gemm_backward, gemm_backward_workspace_bytes),
    runner("activation_backward", read<ActivationBackwardArgs>, activation_backward),
    runner("route_backward", read<RouteBackwardArgs>, route_backward),
    runner("moe_backward", read_layer, moe_backward, moe_backward_workspace_bytes),
};

}  // namespace
}  // namespace narrowmm::pytorch
