#include "narrowmm/moe.h"

#include <algorithm>

#include "cpu/backend.h"
#include "cuda/plan/backend.h"
#include "numerics/between_stages.h"
#include "numerics/formats/format_list.h"
#include "ops/checks.h"
#include "ops/options.h"
#include "ops/plans.h"
#include "ops/variants.h"
#include "tuning/backend.h"

namespace narrowmm {
namespace {

using namespace ops;

constexpr const char* kFunction = "moe";

// Returns the format of both GEMMs' tokens.
Format check_tokens(const MoeArgs& args) {
  check_row_major({kFunction, "x"}, args.x);
  const Format format = args.x.format;
  const Format tokens = args.act_format.value_or(format);
  if (args.act_format && (!formats::is_known(tokens) || is_float(tokens))) {
    refuse(kFunction, "act_format is {}, expected a quantised format or none", name_of(tokens));
  }
  if (format != Format::kBf16 && format != Format::kFp16 && format != args.act_format) {
    refuse(kFunction, "x is {}, expected bf16, fp16 or the layer's act_format, which is {}",
           name_of(format), args.act_format ? name_of(tokens) : "none");
  }
  if ((args.input_scale || args.intermediate_scale) &&
      !formats::format_info(tokens).has_global_scale) {
    refuse(kFunction, "{} has no effect on {} tokens, expected act_format fp8 or nvfp4",
           args.input_scale ? "input_scale" : "intermediate_scale", name_of(tokens));
  }
  if (args.intermediate_scale && !args.quantize_intermediate) {
    refuse(kFunction, "intermediate_scale has no effect on an intermediate that stays in 16 bits");
  }
  return tokens;
}

void check_weights(const MoeArgs& args, Format tokens) {
  const Matrix& up = args.up.weights;
  const Matrix& down = args.down.weights;
  check_projection({kFunction, "up"}, args.up, tokens);
  check_gate({kFunction, "up"}, args.gate, args.up, args.activation, tokens);
  const bool widens = args.act_format && !args.quantize_intermediate;
  check_projection({kFunction, "down"}, args.down,
                   widens ? formats::intermediate_format(tokens) : tokens);
  check_shape({kFunction, "down"}, down, up.batches, up.columns, up.rows,
              "up is [E, I, H] and down is [E, H, I]");
  check_token_phase(kFunction, args.x, up);
}

void check_choice_of_experts(const MoeArgs& args) {
  const Placement& placement = args.placement;
  const int64_t experts = args.up.weights.batches;
  const bool masked = args.masked_rows != nullptr;
  if (int{args.has_logits()} + int{args.choices.ids != nullptr} + int{masked} > 1) {
    refuse(kFunction, "several of logits, ids and rows are given, expected one");
  }
  if (masked) {
    check_range({kFunction, "the number of experts"}, experts, 1, INT32_MAX);
    if (args.scale_on_input) {
      refuse(kFunction, "scale_on_input has no effect with rows, which bring no routing weights");
    }
    return;
  }
  check_placement(kFunction, placement, args.x.rows, args.routing.top_k);
  if (placement.local_experts + placement.shared_experts != experts) {
    refuse(kFunction, "up holds {} experts, expected {} local and {} shared ones", experts,
           placement.local_experts, placement.shared_experts);
  }
  check_choices(kFunction, args.choices);
  if (args.has_logits()) {
    check_shape({kFunction, "logits"}, args.logits, 1, args.x.rows, placement.num_experts,
                "a row for each token, and a column for each of num_experts");
    check_routing(kFunction, args.routing, args.logits);
  }
}

// Returns whether there is anything to do.
bool check_moe(const Context& context, const MoeArgs& args) {
  check_context(kFunction, context);
  check_values(kFunction, table_of(args));
  const Format tokens = check_tokens(args);
  check_weights(args, tokens);
  const Matrix& up = args.up.weights;
  const bool masked = args.masked_rows != nullptr;
  const int64_t batches = masked ? up.batches : 1;
  check_shape({kFunction, "x"}, args.x, batches, args.x.rows, up.columns,
              masked ? "with rows, x is [E, capacity, H]" : "up is [E, I, H] and x is [T, H]");
  check_choice_of_experts(args);
  check_layer_extras(args);
  check_options(kFunction, context, args.options, tokens);
  return !is_empty(args.out) && args.x.rows != 0;
}

// The same, for a call that will run.
bool check_call(const Context& context, const MoeArgs& args, Workspace workspace) {
  check_runnable(kFunction, context);
  if (!check_moe(context, args)) return false;
  const Choices& choices = args.choices;
  const bool chosen = choices.ids != nullptr && (choices.weights.data != nullptr || choices.packed);
  if (!args.has_logits() && args.masked_rows == nullptr && !args.uses_router() && !chosen) {
    refuse(kFunction, "there is no routing, expected logits, or ids and weights, or rows");
  }
  if (const char* obstacle = args.uses_router() ? obstacle_to_router(args) : nullptr) {
    refuse(kFunction, "{}, expected plain 16-bit tokens for the router; pass logits", obstacle);
  }
  if (args.last_stage == LastStage::kExperts) {
    check_pointer({kFunction, "slot_to_row"}, args.slot_to_row, sizeof(int32_t));
    check_pointer({kFunction, "slot_weights"}, args.slot_weights, sizeof(float));
  }
  const Matrix& x = args.x;
  const Matrix& out = args.out;
  const bool in_place = out.data == x.data && args.last_stage == LastStage::kSum &&
                        out.format == x.format && out.row_stride_bytes == x.row_stride_bytes &&
                        (x.batches == 1 || out.batch_stride_bytes == x.batch_stride_bytes);
  if (!in_place) {
    check_apart({kFunction, "out"}, memory_of(out), "x without being x itself", memory_of(x));
  }
  check_memory(kFunction, table_of(args), workspace, in_place);
  return true;
}

}  // namespace

int64_t moe_workspace_bytes(const Context& context, const MoeArgs& args) {
  if (!check_moe(context, args)) return 0;
  int64_t bytes = 0;
  for (const MoeArgs& call : variants_of(args)) {
    bytes =
        std::max(bytes, context.backend == Backend::kCpu ? cpu::moe_workspace_bytes(context, call)
                                                         : cuda::workspace_bytes(context, call));
  }
  return bytes;
}

cuda::Plan ops::plan_moe(const Context& context, const MoeArgs& args, Workspace workspace) {
  return check_call(context, args, workspace) ? tuning::plan(context, args) : cuda::Plan(context);
}

void moe(const Context& context, const MoeArgs& args, Workspace workspace) {
  if (!check_call(context, args, workspace)) return;
  if (context.backend == Backend::kCuda) return tuning::run(context, args, workspace);
  check_workspace_size(kFunction, workspace, cpu::moe_workspace_bytes(context, args));
  cpu::moe(context, args, workspace);
}

void prepare_moe(const Context& context, const MoeArgs& args) {
  if (!check_moe(context, args) || context.backend == Backend::kCpu) return;
  std::vector<MoeArgs> calls;
  for (const int64_t tokens : covering_row_counts(args.x.rows)) {
    MoeArgs fewer = args;
    fewer.x.rows = tokens;
    fewer.out.rows = tokens;
    std::ranges::move(variants_of(fewer), std::back_inserter(calls));
  }
  tuning::prepare(context, calls);
}

std::vector<std::string> moe_configs(const Context& context, const MoeArgs& args) {
  if (!check_moe(context, args)) return {};
  if (context.backend == Backend::kCpu) return {kCpuConfig};
  const bool routed = args.has_logits() || args.choices.ids != nullptr || args.uses_router();
  return cuda::list_configs(context, routed ? args : variants_of(args).front());
}

}  // namespace narrowmm
