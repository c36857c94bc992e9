#include "cuda/plan/layer/decode_config.h"

#include <fmt/format.h>

#include <algorithm>
#include <cstdio>

#include "core/error.h"
#include "cuda/kernels/decode/params.h"
#include "cuda/plan/steps/support.h"
#include "numerics/addressing.h"

namespace narrowmm::cuda {

using namespace stages::decode;
using formats::format_info;
using support::divide_up;

namespace {

constexpr int kReservedSharedBytes = 1024;  // by the driver, for each block
constexpr int kMostDepth = 16;
// A lane of a router holds its experts twice over, in the 80 registers that 12 warps leave it.
constexpr int kMostLaneExpertsOf12Warps = 12;

bool is_aligned(const Matrix& matrix) {
  return (reinterpret_cast<uintptr_t>(matrix.data) | matrix.row_stride_bytes |
          matrix.batch_stride_bytes) %
             16 ==
         0;
}

bool are_scales_readable(const Matrix& weights) {
  const formats::FormatInfo info = format_info(weights.format);
  if (!info.has_scales()) return true;
  if (weights.scale_layout != ScaleLayout::kLinear) return false;
  if (info.group_size == formats::kWholeRow) return true;
  if (info.bits != 8 || info.group_size != 32 * info.scale_bytes) return false;
  // Narrow scales are copied four at a time.
  const uintptr_t address_bits = reinterpret_cast<uintptr_t>(weights.scales) |
                                 weights.scale_row_stride | weights.scale_batch_stride;
  return info.scale_bytes == 4 ||
         (weights.scale_column_stride == 1 && address_bits % 4 == 0 && weights.columns % 128 == 0);
}

bool is_readable(const MoeArgs& args, const Matrix& weights) {
  const formats::FormatInfo info = format_info(weights.format);
  if (weights.column_phase != 0 || weights.row_map.shuffle != 0) return false;
  // There is no decoder for whole numbers in 8 bits. Codes packed for FP8 would have to be widened
  // twice, which makes the chain faster.
  if (info.element == formats::NumberType::kSigned8 || weights.layout == Layout::kPacked8) {
    return false;
  }
  if (info.decode_rounds && formats::is_narrow(weights)) return false;
  // FP16 tokens stay FP16, which cannot hold every weight that has a narrow scale multiplied in.
  if (args.x.format == Format::kFp16 && decode_element(args, weights) != Format::kFp16) {
    return false;
  }
  if (formats::is_packed(weights.layout)) {
    return weights.row_map.step == 1 &&
           (reinterpret_cast<uintptr_t>(weights.data) | weights.batch_stride_bytes) % 16 == 0;
  }
  return weights.layout == Layout::kRowMajor && (info.bits == 8 || info.bits == 16) &&
         weights.columns * info.bits % 128 == 0 && is_aligned(weights) &&
         are_scales_readable(weights);
}

bool are_alike(const Matrix& gate, const Matrix& up) {
  return gate.layout == up.layout && gate.scale_column_stride == up.scale_column_stride &&
         gate.row_map.step * gate.row_stride_bytes == up.row_map.step * up.row_stride_bytes;
}

DecodeRoom room_for(const Plan& plan, const MoeArgs& args, const Matrix& weights,
                    const DecodeConfig& config, int64_t vectors, int64_t totals) {
  const int64_t keys = args.x.rows * args.placement.num_experts;  // borrow the rings
  const int64_t spans = divide_up(weights.columns, kSpanColumns);
  const int64_t first = vectors_offset(weights.format, config.warps, config.depth);
  const int64_t most = plan.card().sm_shared_bytes / 2 - kReservedSharedBytes - kTableBytes;
  const int64_t places =
      std::min(vectors, (most - first - 4 * totals) / (spans * (kSpanBytes + 4)));
  if (places <= 0 || 4 * keys > sums_offset(weights.format, config.warps, config.depth)) return {};
  const int64_t scales = first + places * spans * kSpanBytes;
  const int64_t end = scales + places * spans * 4;
  return {static_cast<int>(places), static_cast<int>(scales), static_cast<int>(end),
          static_cast<int>(end + 4 * totals)};
}

}  // namespace

std::string config_name(const DecodeConfig& config) {
  return fmt::format("{}w{}d{}t{}", kDecodePrefix, config.warps, config.depth, config.team_warps);
}

DecodeConfig parse_decode_config(std::string_view name) {
  DecodeConfig config;
  // NOLINTNEXTLINE(cert-err34-c): the name is spelled again and compared
  std::sscanf(std::string(name).c_str(), "decode-w%2dd%2dt%2d", &config.warps, &config.depth,
              &config.team_warps);
  if (config_name(config) != name || (config.warps != 8 && config.warps != 12) ||
      config.depth < 1 || config.depth > kMostDepth || config.team_warps < 1 ||
      config.warps % config.team_warps != 0) {
    refuse("moe", "config is \"{}\", expected one of the layer's configs()", name);
  }
  return config;
}

DecodeRoom gate_up_room(const Plan& plan, const MoeArgs& args, const DecodeConfig& config) {
  return room_for(plan, args, args.up.weights, config, args.x.rows, 0);
}

DecodeRoom down_room(const Plan& plan, const MoeArgs& args, const DecodeConfig& config) {
  const int64_t octets = divide_up(divide_up(args.out.columns, kTileRows), plan.sms());
  return room_for(plan, args, args.down.weights, config, args.x.rows * args.slots_per_token(),
                  args.x.rows * octets * kTileRows);
}

// E4M3 widens to FP16 in a quarter of the instructions. FP16 with a scale for each span is more
// exact than any act_format, but has less range than BF16 tokens that are to stay as they are.
Format decode_element(const MoeArgs& args, const Matrix& weights) {
  if (weights.format == Format::kFp16) return Format::kFp16;
  const bool may_narrow = args.act_format || args.x.format == Format::kFp16;
  return may_narrow && format_info(weights.format).runs_in_fp8() ? Format::kFp16 : Format::kBf16;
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
  const Matrix& router = args.router.weights;
  if (args.uses_router() &&
      (!support::is_plain(router) || !is_aligned(router) || args.router.channel_scale.data ||
       router.rows > int64_t{kRouterWarps} * plan.sms())) {
    return "it cannot read this router";
  }
  return nullptr;
}

const char* decode_fault(const Plan& plan, const MoeArgs& args, const DecodeConfig& config) {
  if (gate_up_room(plan, args, config).places == 0 || down_room(plan, args, config).places == 0) {
    return "it takes too much shared memory";
  }
  if (config.warps > 8 && args.placement.num_experts > 32 * kMostLaneExpertsOf12Warps) {
    return "routing among so many experts takes too many registers";
  }
  return nullptr;
}

std::vector<DecodeConfig> decode_configs(const Plan& plan, const MoeArgs& args) {
  std::vector<DecodeConfig> configs{{8, 3, 1}, {8, 4, 1}, {8, 2, 1}};
  if (formats::is_packed(args.up.weights.layout)) configs = {{12, 4, 4}, {8, 4, 4}};
  std::erase_if(configs, [&](const auto& config) { return decode_fault(plan, args, config); });
  return configs;
}

}  // namespace narrowmm::cuda
