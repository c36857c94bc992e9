// The layer: the roles x, gate, up, down, out, those below, and those of arguments.h.
#include "core/error.h"
#include "narrowmm/quantize.h"
#include "torch/arguments.h"

namespace narrowmm::pytorch {
namespace {

const Role kDown{"down"};
const Role kUpBias{"up_bias"};
const Role kDownBias{"down_bias"};
const Role kUpChannelScale{"up_channel_scale"};
const Role kDownChannelScale{"down_channel_scale"};
const Role kUpOutputScale{"up_output_scale"};
const Role kDownOutputScale{"down_output_scale"};
const Role kInputScale{"input_scale"};
const Role kIntermediateScale{"intermediate_scale"};
const Role kScaleOnInput{"scale_on_input"};
const Role kOutFeatures{"out_features"};
const Role kAssumeLogits{"assume_logits"};  // for queries: FP32 logits of the right shape

void read_choice_of_experts(Call& call, MoeArgs& args) {
  args.routing = read_routing(call, args.placement.num_experts);
  const bool chosen = call.has(kIds) || call.has(kWeights);
  if (call.has(kRows)) {
    if (chosen) refuse(call.function, "ids and weights have no effect with rows");
    args.masked_rows = call.integers(kRows, args.up.weights.batches);
  } else if (chosen) {
    if (!call.has(kIds) || !(call.has(kWeights) || call.flag(kPackedIds))) {
      refuse(call.function, "{} is missing, expected ids and weights together",
             call.has(kIds) ? "weights" : "ids");
    }
    args.choices = read_choices(call);
    const Tensor& ids = call.tensor(kIds);
    if (!call.has(kMethod)) args.routing.top_k = static_cast<int32_t>(ids.sizes.back());
    if (ids.sizes.back() != args.routing.top_k || ids.numel() != args.x.rows * args.routing.top_k) {
      refuse(call.function, "ids has shape {}, expected [{}, {}]: top_k for each token",
             ids.shape(), args.x.rows, args.routing.top_k);
    }
    call.check_leading_like_x(kIds);
  } else if (!call.has(kLogits) && !call.has(kAssumeLogits)) {
    refuse(call.function, "logits is missing, expected logits, or ids and weights, or a router");
  }

  if (call.has(kLogits)) {
    if (!call.has(kMethod)) refuse(call.function, "routing is missing, expected one with logits");
    args.logits = call.matrix(kLogits, Leading::kRows);
    call.check_leading_like_x(kLogits);
  } else if (call.has(kAssumeLogits)) {
    args.logits = describe(Format::kFp32, 1, args.x.rows, std::max(args.placement.num_experts, 0));
    args.logits.data = args.x.data;
  }
}

MoeArgs read_moe(Call& call) {
  MoeArgs args;
  args.gate = read_projection(call, kGate, kGateBias, kGateChannelScale);
  args.up = read_projection(call, kUp, kUpBias, kUpChannelScale);
  args.down = read_projection(call, kDown, kDownBias, kDownChannelScale);
  const int64_t experts = args.up.weights.batches;
  const Leading leading = call.has(kRows) ? Leading::kBatches : Leading::kRows;
  args.x = call.matrix(kX, leading);
  args.placement = read_placement(call, experts);
  read_choice_of_experts(call, args);

  args.activation = read_activation(call, experts, ActivationKind::kSwiglu);
  args.up_output_scale = call.per_batch(kUpOutputScale, experts, 1);
  args.down_output_scale = call.per_batch(kDownOutputScale, experts, 1);
  if (call.has(kActFormat)) args.act_format = format_named(call.text(kActFormat));
  if (call.has(kInputScale)) args.input_scale = call.per_batch(kInputScale, 1, 1);
  if (call.has(kIntermediateScale)) {
    args.intermediate_scale = call.per_batch(kIntermediateScale, experts, 1);
  }
  args.scale_on_input = call.flag(kScaleOnInput);
  args.options = read_options(call);

  const int64_t hidden = args.down.weights.rows;
  const int64_t columns = call.has(kOutFeatures) ? call.count(kOutFeatures, 0) : hidden;
  if (columns > hidden) {
    refuse(call.function, "out_features is {}, expected at most H, {}", columns, hidden);
  }
  args.out = call.out(leading, columns);
  if (call.has(kOut)) {
    call.check_leading_like_x(kOut);
    if (args.out.columns != columns) {
      refuse(call.function, "out has shape {}, expected {} columns", call.tensor(kOut).shape(),
             columns);
    }
  }
  return args;
}

void run(Call& call) {
  const MoeArgs args = read_moe(call);
  call.with_workspace([&] { return moe_workspace_bytes(call.context(), args); },
                      [&](Workspace workspace) { moe(call.context(), args, workspace); });
}

std::string workspace_bytes(Call& call) {
  return std::to_string(moe_workspace_bytes(call.context(), read_moe(call)));
}

std::string prepare(Call& call) {
  prepare_moe(call.context(), read_moe(call));
  return "null";
}

std::string configs(Call& call) {
  return json_strings(moe_configs(call.context(), read_moe(call)));
}

const Function kFunctions[] = {
    {"moe", "moe", [](Call& call) { call.run_or_repeat(run); }},
    {"moe_workspace_bytes", "moe", workspace_bytes},
    {"prepare_moe", "moe", prepare},
    {"moe_configs", "moe", configs},
};

}  // namespace

}  // namespace narrowmm::pytorch
