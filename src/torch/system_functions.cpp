// What the library knows about itself and this machine, as JSON.
#include <array>
#include <nlohmann/json.hpp>

#include "core/limits.h"
#include "narrowmm/system.h"
#include "numerics/activations/activation_list.h"
#include "numerics/formats/format_list.h"
#include "numerics/packed_layout.h"
#include "numerics/routing/methods.h"
#include "torch/function.h"

namespace narrowmm {
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(Component, usable, description)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(SystemInfo, driver, compiler, blas, devices, cache_directory)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(KernelCounts, compiled, read_from_disk, loaded)
}  // namespace narrowmm

namespace narrowmm::pytorch {
namespace {

using Json = nlohmann::json;

// The name under which Python looks up the dtype that stores a number type.
const char* storage_name(formats::NumberType type) {
  using enum formats::NumberType;
  const std::map<formats::NumberType, const char*> names = {
      {kNone, "none"}, {kFp32, "fp32"},    {kBf16, "bf16"},
      {kFp16, "fp16"}, {kE4m3, "e4m3"},    {kSigned8, "signed_byte"},
      {kE2m1, "byte"}, {kSigned4, "byte"}, {kE8m0, "byte"}};
  return names.at(type);
}

Json json_of(const formats::FormatInfo& info) {
  constexpr std::array kScalings = {"", "tensor", "row", "group", "block"};
  Json tokens = Json::array();
  for (int index = 0; index < formats::kFormatCount; ++index) {
    if (info.tokens.has(Format{index})) tokens.push_back(ops::kFormatNames[index]);
  }
  return {
      {"name", info.name},
      {"family", info.family},
      {"bits", info.bits},
      {"data_dtype", storage_name(info.element)},
      {"scale_dtype", storage_name(info.scale)},
      {"block_rows", info.group_rows},
      {"block_columns", info.group_size == formats::kWholeRow ? 0 : info.group_size},
      {"takes_group_size", info.group_size_varies},
      {"has_global_scale", info.has_global_scale},
      {"has_zero_points", info.has_zero_points},
      {"has_search", info.has_search},
      {"is_packable", info.is_packable()},
      {"has_packed8", info.has_packed8},
      {"tokens", tokens},
      {"natural_tokens", formats::format_info(info.natural_tokens).name},
      {"fp8_scaling", kScalings.at(static_cast<size_t>(info.fp8_scaling))},
  };
}

Json list_formats() {
  Json items;
  for (int index = 0; index < formats::kFormatCount; ++index) {
    items.push_back(json_of(formats::format_info(static_cast<Format>(index))));
  }
  return {{"formats", items},
          {"packed8_tokens", formats::format_info(formats::kPacked8Tokens).name},
          {"packed_marks",
           {{"packed16", packed::row_mark(false)}, {"packed8", packed::row_mark(true)}}},
          {"limits",
           {{"rows", kMaxRows},
            {"columns", kMaxColumns},
            {"depth", kMaxDepth},
            {"batches", kMaxBatches},
            {"experts", kMaxExperts},
            {"top_k", kMaxTopK},
            {"shared_experts", kMaxSharedExperts},
            {"tile_rows", kMaxTileRows}}}};
}

Json list_activations() {
  Json items;
  for (int index = 0; index < formats::kActivationCount; ++index) {
    const auto info = formats::activation_info(static_cast<ActivationKind>(index));
    if (info.identity) continue;
    Json constants = Json::array();
    Json positive = Json::array();
    for (const auto& [name, takes] :
         {std::pair{"alpha", info.alpha}, {"beta", info.beta}, {"limit", info.limit}}) {
      if (takes != formats::Takes::kNothing) constants.push_back(name);
      if (takes == formats::Takes::kPositive) positive.push_back(name);
    }
    items.push_back({{"name", info.name},
                     {"gated", info.gated},
                     {"constants", constants},
                     {"positive", positive}});
  }
  return items;
}

Json list_routing_methods() {
  Json items;
  for (const formats::MethodInfo& info : formats::kMethods) {
    items.push_back({{"name", info.name},
                     {"takes_bias", info.takes_bias()},
                     {"most_groups", info.takes_groups() ? kMaxExperts / 2 : 1},
                     {"most_top_k", info.one_expert ? 1 : kMaxTopK}});
  }
  return items;
}

// For each function, its arguments.
Json list_options() {
  Json functions;
  for (const auto& [name, function] : Functions::all()) {
    Call listing(function.label, {}, Call::Mode::kList);
    if (function.read) function.read(listing);
    functions[function.name] = listing.listed;
  }
  return functions;
}

// A question without arguments.
Function fact(const char* name, auto tell) {
  const auto ask = [=](Call& /*call*/) {
    // Paths and the driver's messages need not be UTF-8.
    return Json(tell()).dump(-1, ' ', false, Json::error_handler_t::replace);
  };
  return {.name = name, .ask = ask};
}

const Functions kFunctions = {
    fact("formats", list_formats),
    fact("activations", list_activations),
    fact("routing_methods", list_routing_methods),
    fact("options", list_options),
    fact("system_info", system_info),
    fact("kernel_counts", kernel_counts),
    fact("version", version),
};

}  // namespace
}  // namespace narrowmm::pytorch
