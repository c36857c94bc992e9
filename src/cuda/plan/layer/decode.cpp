// A layer for a few tokens: [router], gate and up, down. See kernels/decode/decode.cuh.
#include <algorithm>
#include <bit>
#include <cmath>

#include "core/error.h"
#include "cuda/kernels/decode/params.h"
#include "cuda/plan/layer/decode_config.h"
#include "cuda/plan/steps/support.h"
#include "cuda/plan/strategy.h"
#include "numerics/addressing.h"

namespace narrowmm::cuda {
namespace {

using namespace stages::decode;
using namespace support;

constexpr const char* kHeader = "cuda/kernels/decode/decode.cuh";
constexpr int kLanes = 32;

Divisor divisor(int64_t value) { return Divisor::of(static_cast<int32_t>(value)); }

Operand operand_of(const Projection& projection) {
  return {projection.weights, projection.bias, projection.channel_scale};
}

// Scratch for any number of tokens up to x.rows.
struct Scratch {
  Scratch(Plan& plan, const MoeArgs& args) {
    const int64_t tokens = std::min<int64_t>(args.x.rows, kMostTokens);
    const int64_t slots = std::min<int64_t>(tokens * args.slots_per_token(), kMostSlots);
    // BF16 would lose the last bits of FP16 tokens, and FP16 the range of the sums.
    const Format format = args.x.format == Format::kFp16 ? Format::kFp32 : Format::kBf16;
    intermediate = plan_matrix(plan, format, 1, slots, args.up.weights.rows);
    logits = plan_matrix(plan, Format::kFp32, 1, tokens, args.router.weights.rows);
  }

  Matrix intermediate;
  Matrix logits;
};

void add_logits(Plan& plan, const MoeArgs& args, const Matrix& logits) {
  const Matrix& weights = args.router.weights;
  const auto block_rows = static_cast<unsigned>(divide_up(weights.rows, plan.sms()));
  plan.add(stage_kernel("cuda/kernels/decode/logits.cuh", "decode::logits_kernel", args.x.format,
                        weights.format),
           {plan.sms(), kRouterWarps * kLanes},
           LogitsParams{args.x, weights, args.router.bias, logits,
                        static_cast<int32_t>(kRouterWarps / std::bit_ceil(block_rows))});
}

// What both kernels make in the same way of their vectors and weights.
Params params_of(const Plan& plan, const MoeArgs& args, const Matrix& logits, const Matrix& vectors,
                 const Matrix& weights, const Matrix& out, const DecodeRoom& room) {
  return {.source = slot_source(args, logits),
          .experts = divisor(std::max(args.placement.num_experts, 1)),
          .slots_per_token = divisor(args.slots_per_token()),
          .group_slots = divisor(std::min(room.places, kGroupSlots)),
          .blocks = divisor(plan.sms()),
          .octets = divisor(divide_up(out.columns, kTileRows)),
          .steps = divisor(divide_up(weights.columns, unit_columns(weights.format))),
          .spans = divisor(divide_up(weights.columns, kSpanColumns)),
          .columns = static_cast<int32_t>(weights.columns),
          .places = room.places,
          .scales_offset = room.scales_offset,
          .totals_offset = room.totals_offset,
          .scale_on_input = args.scale_on_input,
          .vectors = vectors.data,
          .vector_stride_bytes = vectors.row_stride_bytes,
          .out = out.data,
          .out_stride_bytes = out.row_stride_bytes,
          .out_columns = static_cast<int32_t>(out.columns),
          .out_format = out.format,
          .exponents_offset = packed::exponents_offset(
              packed::panels(weights.rows), packed::chunks(weights.columns, 0),
              formats::format_info(weights.format).packed_scale_bytes)};
}

StageType variant_of(const MoeArgs& args, const DecodeConfig& config, const Matrix& weights,
                     int matrices, Format vectors) {
  return stage_type("decode::Variant", weights.format, static_cast<int>(weights.layout), matrices,
                    vectors, decode_element(args, weights), config.warps, config.depth,
                    config.team_warps);
}

// A block on every SM, and too large for a third: the next kernel's blocks must spread as evenly.
LaunchShape shape_of(const Plan& plan, const DecodeConfig& config, const DecodeRoom& room) {
  return {plan.sms(), config.warps * kLanes, std::max(room.bytes, plan.card().sm_shared_bytes / 3)};
}

void add_gate_up(Plan& plan, const MoeArgs& args, const DecodeConfig& config, const Matrix& logits,
                 const Matrix& intermediate) {
  const DecodeRoom room = gate_up_room(plan, args, config);
  const bool gated = is_gated(args.activation.kind);
  Params params = params_of(plan, args, logits, args.x, args.up.weights, intermediate, room);
  params.source.chosen_ids = nullptr;
  params.source.chosen_weights = nullptr;
  // If the warps that do not route can load them all meanwhile, in two rounds.
  params.holds_all_tokens = room.places == args.x.rows && args.x.rows <= config.warps / 2 &&
                            args.x.rows * params.spans.value <= 8 * (config.warps - args.x.rows);
  params.activation = args.activation;
  params.output_scale = args.up_output_scale;
  params.weights[0] = operand_of(gated ? args.gate : args.up);
  params.weights[1] = operand_of(args.up);
  plan.add(
      stage_kernel(kHeader, "decode::gate_up_kernel",
                   variant_of(args, config, args.up.weights, gated ? 2 : 1, args.x.format),
                   stage_type("decode::QuickSlots", slots_type(params.source), args.scale_on_input),
                   static_cast<int>(args.activation.kind)),
      shape_of(plan, config, room), params);
}

void add_down(Plan& plan, const MoeArgs& args, const DecodeConfig& config, const Matrix& logits,
              const Matrix& intermediate) {
  const DecodeRoom room = down_room(plan, args, config);
  Params params = params_of(plan, args, logits, intermediate, args.down.weights, args.out, room);
  const int64_t octets = std::max(params.octets.value / plan.sms(), 1);
  params.block_octets[0] = divisor(octets);
  params.block_octets[1] = divisor(octets + 1);
  params.output_scale = args.down_output_scale;
  params.routed_scale = args.output_scale;
  params.weights[0] = operand_of(args.down);
  plan.add(stage_kernel(kHeader, "decode::down_kernel",
                        variant_of(args, config, args.down.weights, 1, intermediate.format),
                        stage_type("decode::QuickSlots", slots_type(params.source), true)),
           shape_of(plan, config, room), params);
}

DecodeConfig config_for(const Plan& plan, const MoeArgs& args) {
  const std::string& name = args.options.config;
  if (name.empty()) return decode_configs(plan, args).front();
  const DecodeConfig config = parse_decode_config(name);
  const char* fault = decode_fault(plan, args);
  if (fault == nullptr) fault = decode_fault(plan, args, config);
  if (fault != nullptr) refuse("moe", "config \"{}\" cannot run this call: {}", name, fault);
  return config;
}

// Against the chain, fitted to timings of both on an H100. Fewer launches save a fixed time, but
// every block handles every token, and the weights stream more slowly.
double saved_microseconds(const Plan& plan, const MoeArgs& args) {
  constexpr double kLaunches = 3.6;
  constexpr double kRouter = 1;
  constexpr double kFurtherToken = 0.4;
  constexpr double kSmByte = 3.7e-6;  // of the weights that one SM reads
  const Placement& placement = args.placement;
  const auto tokens = static_cast<double>(args.x.rows);
  const double chance = std::min(1.0, 1.0 * args.routing.top_k / placement.num_experts);
  const double experts =
      placement.shared_experts + placement.local_experts * (1 - std::pow(1 - chance, tokens));
  const Matrix& up = args.up.weights;
  const double bytes = experts * (is_gated(args.activation.kind) ? 3 : 2) *
                       static_cast<double>(up.rows * up.columns) * unit_bytes(up.format) /
                       (kTileRows * unit_columns(up.format));
  return kLaunches + (args.uses_router() ? kRouter : 0) - kFurtherToken * (tokens - 1) -
         kSmByte * bytes / plan.sms();
}

class Decode final : public Strategy<MoeArgs> {
 public:
  bool owns(std::string_view config) const override { return config.starts_with(kDecodePrefix); }

  bool supports(const Context& context, const MoeArgs& args) const override {
    const Plan plan(context);
    return decode_fault(plan, args) == nullptr && !decode_configs(plan, args).empty();
  }

  int64_t scratch_bytes(const Context& context, const MoeArgs& args) const override {
    Plan plan(context);
    if (args.masked_rows == nullptr) Scratch{plan, args};
    return plan.scratch_bytes();
  }

  std::vector<std::string> configs(const Context& context, const MoeArgs& args) const override {
    std::vector<std::string> names;
    for (const DecodeConfig& config : decode_configs(Plan(context), args)) {
      names.push_back(config_name(config));
    }
    return names;
  }

  double estimate(const Context& context, const MoeArgs& args) const override {
    return chained_layer().estimate(context, args) - saved_microseconds(Plan(context), args);
  }

  Plan plan(const Context& context, const MoeArgs& args) const override {
    Plan plan(context);
    const DecodeConfig config = config_for(plan, args);
    const Scratch scratch(plan, args);
    if (args.uses_router()) add_logits(plan, args, scratch.logits);
    const Matrix& logits = args.uses_router() ? scratch.logits : args.logits;
    add_gate_up(plan, args, config, logits, scratch.intermediate);
    add_down(plan, args, config, logits, scratch.intermediate);
    return plan;
  }
};

}  // namespace

const Strategy<MoeArgs>& decoding_layer() {
  static const Decode strategy;
  return strategy;
}

}  // namespace narrowmm::cuda
