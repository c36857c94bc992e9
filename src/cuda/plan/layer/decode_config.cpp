#include "cuda/plan/layer/decode_config.h"

#include <fmt/format.h>

#include <algorithm>
#include <cstdio>

#include "core/error.h"
#include "cuda/kernels/decode/params.h"
#include "cuda/plan/layer/router.h"
#include "cuda/plan/steps/support.h"
#include "numerics/addressing.h"

namespace narrowmm::cuda {

using namespace stages::decode;
using formats::format_info;
using support::divide_up;
using support::is_aligned;

namespace {

constexpr int kReservedSharedBytes = 1024;  // by the driver, for each block
constexpr int kMostDepth = 16;
constexpr int kMostWarps = 16;

// Whether the tensor cores take the codes as they are, and scales are applied to sums.
bool keeps_scales_apart(const Matrix& weights) {
  const formats::FormatInfo info = format_info(weights.format);
  if (formats::is_packed(weights.layout)) return info.decode_rounds;
  return info.runs_in_fp8() || info.scale == formats::NumberType::kFp32;
}

bool are_scales_readable(const Matrix& weights) {
  const formats::FormatInfo info = format_info(weights.format);
  if (!info.has_scales()) return true;
  if (weights.scale_layout != ScaleLayout::kLinear) return false;
  if (info.group_size == formats::kWholeRow) return true;
  if (info.bits != 8 || (info.scale_bytes != 4 && info.group_size != 32)) return false;
  // Narrow scales are copied four at a time.
  const uintptr_t address_bits = reinterpret_cast<uintptr_t>(weights.scales) |
                                 weights.scale_row_stride | weights.scale_batch_stride;
  return info.scale_bytes == 4 ||
         (weights.scale_column_stride == 1 && address_bits % 4 == 0 && weights.columns % 128 == 0);
}

bool is_readable(const MoeArgs& args, const Matrix& weights) {
  const formats::FormatInfo info = format_info(weights.format);
  if (weights.column_phase != 0 || weights.row_map.shuffle != 0) return false;
  // FP16 tokens stay FP16, which cannot hold every weight that has a narrow scale multiplied in.
  if (args.x.format == Format::kFp16 && decode_element(args, weights) != Format::kFp16) {
    return false;
  }
  if (formats::is_packed(weights.layout)) {
    return weights.row_map.step == 1 && is_aligned(weights.data) &&
           weights.batch_stride_bytes % 16 == 0;
  }
  return weights.layout == Layout::kRowMajor && (info.bits == 8 || info.bits == 16) &&
         weights.columns * info.bits % 128 == 0 && is_aligned(weights) &&
         are_scales_readable(weights);
}

bool are_alike(const Matrix& gate, const Matrix& up) {
  return gate.layout == up.layout && gate.scale_column_stride == up.scale_column_stride &&
         gate.row_map.step * gate.row_stride_bytes == up.row_map.step * up.row_stride_bytes;
}

// `own` bytes, and `own_per_place` more for each place, are the kernel's own part.
DecodeRoom room_within(int most_bytes, const MoeArgs& args, const Matrix& weights,
                       DecodeRings rings, int64_t vectors, int own, int own_per_place) {
  const int64_t spans = divide_up(weights.columns, kSpanColumns);
  const int64_t first = ring_bytes(weights.format, rings.warps, rings.depth);
  const int64_t scale_bytes = divide_up(spans, 2) * 8;
  const int64_t places = std::min(
      vectors, (most_bytes - first - own) / (spans * kSpanBytes + scale_bytes + own_per_place));
  if (places < std::min<int64_t>(args.x.rows, kGroupSlots)) return {};
  const int64_t scales = first + places * spans * kSpanBytes;
  const int64_t end = scales + places * scale_bytes;
  const int64_t bytes = std::max(end + own + places * own_per_place,
                                 routing_bytes(args.x.rows, args.placement.num_experts));
  if (bytes > most_bytes) return {};
  return {static_cast<int>(places), static_cast<int>(scales), static_cast<int>(end),
          static_cast<int>(bytes)};
}

bool is_sound(DecodeRings rings) {
  return rings.warps >= kMostTokens && rings.warps <= kMostWarps && rings.depth >= 1 &&
         rings.depth <= kMostDepth;
}

}  // namespace

std::string config_name(const DecodeConfig& config) {
  return fmt::format("{}w{}d{}+w{}d{}", kDecodePrefix, config.gate_up.warps, config.gate_up.depth,
                     config.down.warps, config.down.depth);
}

DecodeConfig parse_decode_config(std::string_view name) {
  DecodeConfig config;
  // NOLINTNEXTLINE(cert-err34-c): the name is spelled again and compared
  std::sscanf(std::string(name).c_str(), "decode-w%2dd%2d+w%2dd%2d", &config.gate_up.warps,
              &config.gate_up.depth, &config.down.warps, &config.down.depth);
  if (config_name(config) != name || !is_sound(config.gate_up) || !is_sound(config.down)) {
    refuse("moe", "config is \"{}\", expected one of the layer's configs()", name);
  }
  return config;
}

int thread_registers(const DecodeConfig& config) {
  constexpr int kSchedulers = 4;
  constexpr int kLaneRegisters = 512;  // of one scheduler
  const int64_t warps =
      divide_up(config.gate_up.warps, kSchedulers) + divide_up(config.down.warps, kSchedulers);
  return static_cast<int>(kLaneRegisters / warps / 8 * 8);
}

int block_octets(const Plan& plan, const MoeArgs& args) {
  return static_cast<int>(divide_up(divide_up(args.out.columns, kTileRows), plan.sms()));
}

// Two blocks of one kernel on an SM would take up to twice as long. The second kernel's are too
// large for that. The first's are too large to go beside both another and one of their
// predecessor's.
DecodeRooms::DecodeRooms(const Plan& plan, const MoeArgs& args, const DecodeConfig& config) {
  constexpr int kRounding = 256;
  constexpr int kOtherBytes = kReservedSharedBytes + kTableBytes + kRounding;
  const int sm_bytes = plan.card().sm_shared_bytes;
  const int both = sm_bytes - 2 * kOtherBytes;
  const int least_down = sm_bytes / 2 - kReservedSharedBytes;
  gate_up = room_within(both - least_down, args, args.up.weights, config.gate_up, args.x.rows,
                        pieces_bytes(config.gate_up.warps), 0);
  gate_up.bytes = std::max(gate_up.bytes, sm_bytes / 3);
  down =
      room_within(both - gate_up.bytes, args, args.down.weights, config.down,
                  args.x.rows * args.slots_per_token(), 0, record_bytes(block_octets(plan, args)));
  down.bytes = std::max(down.bytes, least_down);
}

// E4M3 widens to FP16 in a quarter of the instructions. FP16 with a scale for each span is more
// exact than any act_format, but has less range than BF16 tokens that are to stay as they are.
Format decode_element(const MoeArgs& args, const Matrix& weights) {
  if (weights.format == Format::kFp16 || weights.layout == Layout::kPacked8) return Format::kFp16;
  const bool may_narrow = args.act_format || args.x.format == Format::kFp16;
  return may_narrow && keeps_scales_apart(weights) ? Format::kFp16 : Format::kBf16;
}

const char* decode_fault(const Plan& plan, const MoeArgs& args) {
  if (!plan.card().hopper) return "the card is no Hopper";
  if (args.options.batch_invariant) return "batch_invariant is set";
  if (args.masked_rows || args.opens_activation() || args.token_scale.data ||
      args.last_stage != LastStage::kSum) {
    return "the call is no plain routed layer";
  }
  // Vectors are never quantised here. That is only more exact than FP8 under measured scales, but
  // a calibrated scale clips, and the other formats are asked for because of how they round.
  if (args.input_scale || args.intermediate_scale ||
      (args.act_format && !format_info(*args.act_format).runs_in_fp8())) {
    return "it cannot round the activations so";
  }
  if (args.x.rows > kMostTokens || args.x.rows * args.slots_per_token() > kMostSlots) {
    return "there are too many tokens";
  }
  if (format_info(args.x.format).is_quantized() || !is_aligned(args.x)) {
    return "x is not in 16 bits with rows aligned to 16 bytes";
  }
  const Matrix& up = args.up.weights;
  if (std::max(up.rows, up.columns) > kMostSize || std::min(up.rows, up.columns) == 0 ||
      (up.rows | up.columns) % kTileRows != 0 || up.batches == 0 || up.batches >= UINT16_MAX) {
    return "H and I are not multiples of 8 below 32768";
  }
  if (!is_readable(args, up) || !is_readable(args, args.down.weights) ||
      (is_gated(args.activation.kind) &&
       (!is_readable(args, args.gate.weights) || !are_alike(args.gate.weights, up)))) {
    return "it cannot read these weights in place";
  }
  if (!args.choices.ids && support::routes_from_memory(args)) {
    return "there are too many experts or groups";
  }
  if (args.uses_router() && !has_few_logits(plan, args)) return "it cannot read this router";
  return nullptr;
}

const char* decode_fault(const Plan& plan, const MoeArgs& args, const DecodeConfig& config) {
  if (block_octets(plan, args) > config.down.warps) return "there are too few SMs for H";
  const DecodeRooms rooms(plan, args, config);
  if (rooms.gate_up.places == 0 || rooms.down.places == 0) return "it takes too much shared memory";
  return nullptr;
}

std::vector<DecodeConfig> decode_configs(const Plan& plan, const MoeArgs& args) {
  std::vector<DecodeConfig> configs{
      {{8, 3}, {16, 2}}, {{8, 2}, {16, 2}}, {{8, 3}, {8, 4}}, {{8, 2}, {8, 2}}};
  // Several FP32 scales in 128 columns take more registers than 24 warps can have.
  const Matrix& up = args.up.weights;
  if (format_info(up.format).scale_bytes == 4 && formats::group_size(up) < 128) {
    configs = {{{8, 3}, {8, 4}}, {{8, 2}, {8, 4}}, {{8, 2}, {8, 2}}, {{8, 2}, {16, 2}}};
  }
  if (formats::is_packed(up.layout)) {
    configs = {{{12, 4}, {16, 2}}, {{12, 3}, {16, 2}}, {{16, 2}, {16, 2}}, {{8, 2}, {16, 2}}};
  }
  std::erase_if(configs, [&](const auto& config) { return decode_fault(plan, args, config); });
  return configs;
}

}  // namespace narrowmm::cuda
