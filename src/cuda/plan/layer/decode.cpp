// A layer for a few tokens: [router], gate and up, down. See kernels/decode/.
#include <algorithm>
#include <set>
#include <type_traits>

#include "core/error.h"
#include "cuda/kernels/decode/constants.h"
#include "cuda/plan/layer/decode_config.h"
#include "cuda/plan/layer/router.h"
#include "cuda/plan/steps/support.h"
#include "cuda/plan/strategy.h"
#include "numerics/addressing.h"

namespace narrowmm::cuda {
namespace {

using namespace stages::decode;
using namespace support;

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
    logits = plan_matrix(plan, args.router_format(), 1, tokens, args.router.weights.rows);
  }

  Matrix intermediate;
  Matrix logits;
};

// What both kernels make in the same way of their vectors and weights.
Params params_of(const Plan& plan, const MoeArgs& args, const Matrix& logits, const Matrix& vectors,
                 const Matrix& weights, const Matrix& out, const DecodeRoom& room) {
  return {.source = slot_source(args, logits),
          .experts = divisor(std::max(args.placement.num_experts, 1)),
          .slots_per_token = divisor(args.slots_per_token()),
          .blocks = divisor(plan.sms()),
          .octets = divisor(divide_up(out.columns, kTileRows)),
          .steps = divisor(divide_up(weights.columns, unit_columns(weights.format))),
          .spans = divisor(divide_up(weights.columns, kSpanColumns)),
          .columns = static_cast<int32_t>(weights.columns),
          .places = room.places,
          .scales_offset = room.scales_offset,
          .own_offset = room.own_offset,
          .scale_on_input = args.scale_on_input,
          .one_token = args.x.rows == 1,
          .vectors = vectors.data,
          .vector_stride_bytes = vectors.row_stride_bytes,
          .out = out.data,
          .out_stride_bytes = out.row_stride_bytes,
          .out_format = out.format,
          .exponents_offset = formats::packed_exponents_offset(weights)};
}

StageType variant_of(const MoeArgs& args, const DecodeConfig& config, DecodeRings rings,
                     const Matrix& weights, int matrices, Format vectors) {
  return stage_type("decode::Variant", weights.format, static_cast<int>(weights.layout),
                    formats::columns_per_stored_scale(weights), matrices, vectors,
                    decode_element(args, weights), rings.warps, rings.depth,
                    thread_registers(config));
}

// The kernels read logits one by one, so their alignment makes no other kernel.
StageType slots_of(stages::SlotSource source, bool weighs) {
  source.logits = source.routing.bias.data = nullptr;
  source.logit_stride_bytes = 0;
  return stage_type("decode::QuickSlots", slots_type(source), weighs);
}

StageType constants_of(auto params) {
  std::string list;
  auto append = [&list]<class T>(const T& field) {
    using Number = std::conditional_t<std::is_pointer_v<T>, bool, int64_t>;
    list += (list.empty() ? "" : ",") + std::to_string(static_cast<Number>(field));
  };
  visit_constants(append, params);
  thread_local std::set<std::string> lists;  // stage_type() knows a text by its address
  return stage_type("decode::Constants", lists.insert(list).first->c_str());
}

// Packed weights take longer to multiply than to load, and gain nothing.
NextWeights next_weights(const Plan& plan, const Matrix& down, const DecodeConfig& config) {
  constexpr int kBlockBytes = 32 << 10;
  const int piece_bytes = kBlockBytes / config.gate_up.warps / 128 * 128;
  const int64_t pieces = dense_bytes(down) / piece_bytes;
  if (formats::is_packed(down.layout) || pieces == 0) return {};
  return {down.data, down.batch_stride_bytes, divisor(pieces), piece_bytes,
          ring_bytes(down.format, config.down.warps, config.down.depth) * plan.sms() / piece_bytes};
}

void add_gate_up(Plan& plan, const MoeArgs& args, const DecodeConfig& config,
                 const DecodeRoom& room, const Matrix& logits, const Scratch& scratch) {
  // The second kernel takes some 4 us to route and fill its rings, and slows the first meanwhile.
  // That takes longest beside packed weights, whose decoding keeps the schedulers busy.
  const Matrix& up = args.up.weights;
  const int release_bytes = (formats::is_packed(up.layout) ? 200 : 90) << 10;
  const DecodeRings rings = config.gate_up;
  const bool gated = is_gated(args.activation.kind);
  GateUpParams params{
      .common = params_of(plan, args, logits, args.x, up, scratch.intermediate, room),
      .release_units = release_bytes / ring_bytes(up.format, rings.warps, 1),
      .weights = {operand_of(gated ? args.gate : args.up), operand_of(args.up)},
      .activation = args.activation,
      .next = next_weights(plan, args.down.weights, config)};
  params.common.source.chosen_ids = nullptr;
  params.common.source.chosen_weights = nullptr;
  params.common.output_scale = args.up_output_scale;
  plan.add(stage_kernel("cuda/kernels/decode/gate_up.cuh", "decode::gate_up_kernel",
                        variant_of(args, config, rings, up, gated ? 2 : 1, args.x.format),
                        slots_of(params.common.source, args.scale_on_input),
                        static_cast<int>(args.activation.kind), constants_of(params)),
           {plan.sms(), rings.warps * kLanes, room.bytes}, params);
}

void add_down(Plan& plan, const MoeArgs& args, const DecodeConfig& config, const DecodeRoom& room,
              const Matrix& logits, const Scratch& scratch) {
  const DecodeRings rings = config.down;
  const Matrix& down = args.down.weights;
  const int octets = block_octets(plan, args);
  DownParams params{
      .common = params_of(plan, args, logits, scratch.intermediate, down, args.out, room),
      .octet_warps = divisor(rings.warps / octets),
      .block_rows = divisor(int64_t{octets} * kTileRows),
      .out_columns = static_cast<int32_t>(args.out.columns),
      .routed_scale = args.output_scale,
      .weights = operand_of(args.down)};
  params.common.output_scale = args.down_output_scale;
  plan.add(stage_kernel("cuda/kernels/decode/down.cuh", "decode::down_kernel",
                        variant_of(args, config, rings, down, 1, scratch.intermediate.format),
                        slots_of(params.common.source, true), constants_of(params)),
           {plan.sms(), rings.warps * kLanes, room.bytes}, params);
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

// Against the chain, on an H100, from bench/fit_decode.py. Fewer launches save a fixed time, but
// every block handles every token, and the weights stream more slowly.
double saved_microseconds(const Plan& plan, const MoeArgs& args) {
  constexpr double kLaunches = 5.5;
  constexpr double kManyTokens = 4.1;  // more than a group holds
  // For each unit that one SM multiplies.
  constexpr double kRowUnit = 0.0039;
  constexpr double kPacked16Unit = 0.0055;
  constexpr double kPacked8Unit = 0.008;
  const Matrix& up = args.up.weights;
  const double unit = up.layout == Layout::kPacked8    ? kPacked8Unit
                      : up.layout == Layout::kPacked16 ? kPacked16Unit
                                                       : kRowUnit;
  const double experts =
      args.placement.shared_experts +
      args.placement.local_experts * chance_of_a_token(args.routing, args.placement, args.x.rows);
  const auto units = (is_gated(args.activation.kind) ? 3 : 2) * up.rows / kTileRows *
                     divide_up(up.columns, unit_columns(up.format));
  return kLaunches - (args.x.rows > kGroupSlots ? kManyTokens : 0) -
         unit * experts * static_cast<double>(units) / plan.sms();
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
    if (args.uses_router()) plan_few_logits(plan, args, scratch.logits, true);
    const Matrix& logits = args.uses_router() ? scratch.logits : args.logits;
    const DecodeRooms rooms(plan, args, config);
    add_gate_up(plan, args, config, rooms.gate_up, logits, scratch);
    add_down(plan, args, config, rooms.down, logits, scratch);
    return plan;
  }
};

}  // namespace

const Strategy<MoeArgs>& decoding_layer() {
  static const Decode strategy;
  return strategy;
}

}  // namespace narrowmm::cuda
