// Routing, sorting and the weighted sum, each by itself.
#include "torch/function.h"
#include "torch/sizes.h"

namespace narrowmm::pytorch {
namespace {

struct Route {
  Routing routing;
  Matrix logits;
  int32_t* ids = nullptr;
  float* weights = nullptr;
};

Route read_route(Call& call) {
  Route args;
  call.require({"logits", "ids", "weights"});
  call.matrix("logits", args.logits, Leading::kRows, Access::kRead);
  ops::walk_routing(args.routing, call);
  ops::walk_routing_bias(args.routing, args.logits.columns, call);
  call.array("ids", args.ids, args.logits.rows * args.routing.top_k);
  call.array("weights", args.weights, args.logits.rows * args.routing.top_k);
  return args;
}

void run_route(const Context& context, const Route& args) {
  route(context, args.routing, args.logits, args.ids, args.weights);
}

SortArgs read_sort(Call& call) {
  SortArgs args;
  call.require({"ids", "local_experts"});
  if (call.has("ids")) {
    args.top_k = entries_per_token(call, "ids");
    args.tokens = call.tensor("ids").numel() / args.top_k;
    args.choices.wide_ids = has_wide_ids(call);
  }
  ops::walk_sizes(args, call);
  args.placement.num_experts = known_experts(call, args.placement);
  ops::walk_options(args, call);
  return args;
}

FinalizeArgs read_finalize(Call& call) {
  FinalizeArgs args;
  call.require({"rows", "slot_to_row", "out"});
  if (call.has("slot_to_row")) args.slots_per_token = entries_per_token(call, "slot_to_row");
  ops::walk_options(args, call);
  return args;
}

const Functions kFunctions = {
    runner("route", read_route, run_route),
    runner("sort", read_sort, sort_slots, sort_workspace_bytes),
    runner("finalize", read_finalize, finalize),
};

}  // namespace
}  // namespace narrowmm::pytorch
