// The names of problems, as the tuning file holds them.
#include <fmt/format.h>

#include "cuda/plan/backend.h"
#include "numerics/formats/format_list.h"
#include "tuning/winners.h"

namespace narrowmm::tuning {
namespace {

const char* name_of(Format format) { return formats::format_info(format).name; }

std::string weights_name(const Matrix& weights) {
  constexpr const char* kLayouts[] = {"",          "/column_major", "/block_major",
                                      "/packed16", "/packed8",      "/sparse"};
  const bool has_groups = formats::format_info(weights.format).group_size_varies;
  return fmt::format("{}{}{}{}{}", name_of(weights.format),
                     has_groups ? fmt::format("/g{}", weights.group_size) : "",
                     kLayouts[static_cast<int>(weights.layout)],
                     weights.row_map.step > 1 || weights.row_map.shuffle > 0 ? "/mapped" : "",
                     weights.row_phase != 0 ? "/phased" : "");
}

bool has_vectors(const Projection& projection) {
  return projection.bias.data != nullptr || projection.channel_scale.data != nullptr;
}

// Some configs take no `vectors`: biases, or scales of channels or tokens.
std::string options_name(const Context& context, const Activation& activation,
                         const GemmOptions& options, bool vectors) {
  std::string name = is_gated(activation.kind) ? " gated" : "";
  if (vectors) name += " vectors";
  if (options.fast_accum) name += " fast_accum";
  if (context.max_sms > 0) name += fmt::format(" max_sms={}", context.max_sms);
  return name;
}

}  // namespace

std::string problem_name(const Context& context, const GemmArgs& args) {
  constexpr const char* kKinds[] = {"uniform", "masked", "ragged", "tiles"};
  const Matrix& weights = args.up.weights;
  const bool vectors =
      has_vectors(args.up) || has_vectors(args.gate) || args.token_scale.data != nullptr;
  return fmt::format(
      "gemm rows<={} n={} k={} {}={}{} x={} w={} out={}{}", cuda::row_bucket(args.out.rows),
      weights.rows, weights.columns, kKinds[static_cast<int>(args.batches.kind)], weights.batches,
      args.batches.route != nullptr ? " routed" : "", name_of(args.x.format), weights_name(weights),
      name_of(args.out.format), options_name(context, args.activation, args.options, vectors));
}

std::string problem_name(const Context& context, const MoeArgs& args) {
  const Matrix& up = args.up.weights;
  const bool vectors = has_vectors(args.up) || has_vectors(args.gate) || has_vectors(args.down) ||
                       args.scale_on_input || args.token_scale.data != nullptr;
  return fmt::format(
      "moe {}<={} experts={}/{} top_k={} hidden={} intermediate={} x={} w={}{}{}{}{}",
      args.masked_rows != nullptr ? "capacity" : "tokens", cuda::row_bucket(args.x.rows),
      up.batches, args.placement.num_experts, args.routing.top_k, up.columns, up.rows,
      name_of(args.act_format.value_or(args.x.format)), weights_name(up),
      options_name(context, args.activation, args.options, vectors),
      args.opens_activation() ? " open" : "", args.last_stage == LastStage::kSum ? "" : " unsummed",
      args.fast_sum ? " fast_sum" : "");
}

}  // namespace narrowmm::tuning
