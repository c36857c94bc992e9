// A layer, and the questions about one.
#include "narrowmm/quantize.h"
#include "ops/plans.h"
#include "torch/function.h"
#include "torch/sizes.h"

namespace narrowmm::pytorch {
namespace {

// An empty tensor has no address, so only here can it be told from an absent one.
void check_choice_of_experts(const Call& call, bool assumes_logits, bool packed_ids) {
  const bool chosen = call.has("ids") || call.has("weights");
  for (const char* name : {"ids", "weights", "rows"}) {
    if (call.has("logits") && call.has(name)) {
      refuse(call.function, "{} has no effect with logits; leave it out", name);
    }
  }
  if (call.has("rows")) {
    if (chosen) refuse(call.function, "ids and weights have no effect with rows");
  } else if (chosen) {
    if (!call.has("ids") || !(call.has("weights") || packed_ids)) {
      refuse(call.function, "{} is missing, expected ids and weights together",
             call.has("ids") ? "weights" : "ids");
    }
  } else if (!call.sets("logits") && !call.has("router") && !assumes_logits) {
    refuse(call.function, "logits is missing, expected logits, or ids and weights, or a router");
  } else if (!call.sets("method")) {
    refuse(call.function, "routing is missing, expected one with logits");
  }
}

void size_ids(const Call& call, MoeArgs& args) {
  const Tensor& ids = call.tensor("ids");
  const int32_t top_k = entries_per_token(call, "ids");
  if (!call.has("method")) args.routing.top_k = top_k;
  if (top_k != args.routing.top_k || ids.numel() != args.x.rows * top_k) {
    refuse(call.function, "ids has shape {}, expected [{}, {}]: top_k for each token", ids.shape(),
           args.x.rows, args.routing.top_k);
  }
  args.choices.wide_ids = has_wide_ids(call);
}

void read_out(Call& call, MoeArgs& args) {
  const int64_t hidden = args.down.weights.rows;
  int32_t columns = narrowed(hidden);
  call.scope = Scope::kSetting;
  call.count("out_features", columns, {1, hidden});
  if (args.last_stage == LastStage::kRouter) columns = args.placement.num_experts;
  call.finish_out(args.out, call.has("rows") ? Leading::kBatches : Leading::kRows, columns);
  if (args.out.columns != columns) {
    refuse(call.function, "out has shape {}, expected {} columns", call.tensor("out").shape(),
           columns);
  }
}

MoeArgs read_moe(Call& call) {
  MoeArgs args;
  call.require({"x", "up", "down"});
  call.read_context();
  call.read_workspace();
  bool assumes_logits = false;  // for queries: FP32 logits of the right shape
  call.flag("assume_logits", assumes_logits);
  ops::walk_sizes(args, call);
  size_placement(call, args);
  if (call.has("ids")) size_ids(call, args);
  ops::walk_options(args, call);
  read_out(call, args);

  check_choice_of_experts(call, assumes_logits, args.choices.packed);
  for (const char* name : {"logits", "ids", "weights"}) call.check_leading_like_x(name);
  if (assumes_logits) {
    args.logits = describe(Format::kFp32, 1, args.x.rows, std::max(args.placement.num_experts, 0));
    args.logits.data = args.x.data;
  }
  return args;
}

const Functions kFunctions = {
    planned_runner("moe", read_moe, moe, moe_workspace_bytes, ops::plan_moe),
    question("moe_workspace_bytes", "moe", read_moe, moe_workspace_bytes),
    question("prepare_moe", "moe", read_moe, prepare_moe),
    question("moe_configs", "moe", read_moe, moe_configs),
};

}  // namespace
}  // namespace narrowmm::pytorch
