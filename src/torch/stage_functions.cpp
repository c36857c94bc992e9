// Routing, sorting and the weighted sum, each by itself.
#include "torch/function.h"
#include "torch/sizes.h"

namespace narrowmm::pytorch {
namespace {

ops::RouteArgs read_route(Call& call) {
  ops::RouteArgs args;
  call.require({"logits", "ids", "weights"});
  ops::walk_options(args, call);
  return args;
}

void run_route(const Context& context, const ops::RouteArgs& args) {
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
