// What a GEMM and a layer check alike: format pairs, weights, activation and options.
#include "core/limits.h"
#include "numerics/addressing.h"
#include "numerics/formats/format_list.h"
#include "ops/checks.h"

namespace narrowmm::ops {
namespace {

bool is_supported(Format tokens, Format weights) {
  return formats::is_known(tokens) && formats::format_info(weights).tokens.has(tokens);
}

const char* reason_against(Format tokens, Format weights) {
  if (tokens == Format::kFp32 || weights == Format::kFp32) return "no GEMM takes FP32 operands";
  if (is_float(tokens)) return "the tensor cores take one 16-bit type for both operands";
  if (is_float(weights)) return "16-bit weights take only tokens of their own type";
  return "no kernel combines these two kinds of scale";
}

bool uses_fp8_arithmetic(Format tokens) { return formats::format_info(tokens).runs_in_fp8(); }

}  // namespace

void check_pair(Name weights_name, Format tokens, Format weights) {
  if (is_supported(tokens, weights)) return;
  const Format nearest = weights == Format::kFp32 ? Format::kBf16 : weights;
  std::string choices;
  for (int index = 0; index < formats::kFormatCount; ++index) {
    const auto format = static_cast<Format>(index);
    if (!is_supported(format, nearest)) continue;
    choices += choices.empty() ? "" : " or ";
    choices += name_of(format);
  }
  refuse(weights_name.function,
         "x is {} and {} is {}, an unsupported pair: {}. The nearest supported is {} weights with "
         "tokens in {}.",
         name_of(tokens), weights_name.argument, name_of(weights), reason_against(tokens, weights),
         name_of(nearest), choices);
}

void check_projection(Name name, const Projection& projection, Format tokens) {
  const auto [function, argument] = name;
  const Matrix& weights = projection.weights;
  check_view(name, weights);
  check_pair(name, tokens, weights.format);
  if (weights.columns == 0 || weights.columns > kMaxDepth || weights.batches > kMaxBatches) {
    refuse(function, "{} has shape {}, expected 1 to {} columns and at most {} batches", argument,
           shape_of(weights), kMaxDepth, kMaxBatches);
  }
  if (weights.layout == Layout::kPacked8 && !uses_fp8_arithmetic(tokens)) {
    refuse(function,
           "{} was packed for FP8 tokens, but x is {}: pack it with the act_format "
           "of x",
           argument, name_of(tokens));
  }
  const bool bytes = formats::format_info(weights.format).bits == 8 || uses_fp8_arithmetic(tokens);
  const int multiple = bytes ? 16 : 8;
  if (weights.column_phase % multiple != 0 || weights.row_phase % 8 != 0) {
    refuse(function,
           "{} starts {} rows and {} columns into a scale block, expected multiples of 8 and {}",
           argument, weights.row_phase, weights.column_phase, multiple);
  }
}

void check_gate(Name up_name, const Projection& gate, const Projection& up,
                const Activation& activation, Format tokens) {
  const auto [function, argument] = up_name;
  check_activation(function, activation);
  const Matrix& first = gate.weights;
  const Matrix& second = up.weights;
  if (!is_gated(activation.kind)) {
    if (first.columns != 0 || gate.bias.data != nullptr || gate.channel_scale.data != nullptr) {
      refuse(function, "gate and gate_bias have no effect, as the activation is not gated");
    }
    return;
  }
  if (first.columns == 0) {
    refuse(function, "gate is missing, expected one for a gated activation");
  }
  if (first.format != second.format || first.layout != second.layout) {
    refuse(function, "gate is {} {}, expected {} {} like {}", name_of(first.layout),
           name_of(first.format), name_of(second.layout), name_of(second.format), argument);
  }
  check_projection({function, "gate"}, gate, tokens);
  check_shape({function, "gate"}, first, second.batches, second.rows, second.columns,
              "gate and up have one shape");
  if (formats::group_size(first) != formats::group_size(second) ||
      first.column_phase != second.column_phase || first.scale_layout != second.scale_layout ||
      first.row_map.step != second.row_map.step ||
      first.row_map.shuffle != second.row_map.shuffle) {
    refuse(function,
           "gate differs from {} in group_size, column_phase, scale layout or row order, expected "
           "the same in each",
           argument);
  }
}

void check_token_phase(const char* function, const Matrix& x, const Matrix& weights) {
  const int group = formats::group_size(x);
  if (group == formats::kWholeRow || x.column_phase == weights.column_phase % group) return;
  refuse(function,
         "x has column_phase {}, expected {}: its scale blocks must line up with the weights'",
         x.column_phase, weights.column_phase % group);
}

void check_options(const char* function, const Context& context, const GemmOptions& options,
                   Format tokens) {
  if (options.fast_accum && !uses_fp8_arithmetic(tokens)) {
    refuse(function, "fast_accum has no effect on {} tokens, expected fp8, fp8_row or fp8_group",
           name_of(tokens));
  }
  if (options.batch_invariant && options.config == "cublaslt") {
    refuse(function, "batch_invariant cannot be kept with cublaslt, expected one of the two");
  }
  if (context.backend == Backend::kCpu && !options.config.empty() && options.config != kCpuConfig) {
    refuse(function, "config is \"{}\", expected \"{}\": the others need CUDA tensors",
           options.config, kCpuConfig);
  }
}

}  // namespace narrowmm::ops
