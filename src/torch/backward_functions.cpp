// The backwards. They are few beside their work, so no plan of theirs is kept.
#include "ops/backward/tables.h"
#include "torch/experts.h"
#include "torch/function.h"

namespace narrowmm::pytorch {
namespace {

template <class Args>
Args read(Call& call) {
  Args args;
  call.require({"gradient", "out"});
  call.read_context();
  ops::walk_backward(args, call);
  return args;
}

void run_gemm(Call& call) {
  const auto args = read<GemmBackwardArgs>(call);
  const Context& context = call.context();
  gemm_backward(context, args, call.workspace(gemm_backward_workspace_bytes(context, args)));
}

void run_activation(Call& call) {
  activation_backward(call.context(), read<ActivationBackwardArgs>(call));
}

void run_route(Call& call) { route_backward(call.context(), read<RouteBackwardArgs>(call)); }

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
  Placement& placement = layer.placement;
  placement.local_experts = narrowed(layer.up.weights.batches - placement.shared_experts);
  placement.num_experts = known_experts(call, placement);
  if (call.has("ids")) {
    layer.routing.top_k = entries_per_token(call, "ids");
    layer.x.rows = call.tensor("ids").numel() / layer.routing.top_k;
  }
  ops::walk_options(layer, call);
  read_saved(call, layer);
  ops::walk_backward(args, call);
  return args;
}

void run_layer(Call& call) {
  const MoeBackwardArgs args = read_layer(call);
  const Context& context = call.context();
  moe_backward(context, args, call.workspace(moe_backward_workspace_bytes(context, args)));
}

const Function kFunctions[] = {
    {"gemm_backward", "gemm_backward", run_gemm, only<read<GemmBackwardArgs>>},
    {"activation_backward", "activation_backward", run_activation,
     only<read<ActivationBackwardArgs>>},
    {"route_backward", "route_backward", run_route, only<read<RouteBackwardArgs>>},
    {"moe_backward", "moe_backward", run_layer, only<read_layer>},
};

}  // namespace
}  // namespace narrowmm::pytorch
