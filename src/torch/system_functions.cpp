// What the library knows about itself and this machine, as JSON.
#include <array>
#include <nlohmann/json.hpp>
#include <stdexcept>

#include "core/limits.h"
#include "narrowmm/system.h"
#include "numerics/formats/format_list.h"
#include "numerics/packed_layout.h"
#include "torch/function.h"

namespace narrowmm::pytorch {
namespace {

using Json = nlohmann::json;

// Paths and the driver's messages need not be UTF-8.
std::string text_of(const Json& value) {
  return value.dump(-1, ' ', false, Json::error_handler_t::replace);
}

// The name under which Python looks up the dtype that stores a number type.
const char* storage_name(formats::NumberType type) {
  using enum formats::NumberType;
  switch (type) {
    case kNone:
      return "none";
    case kFp32:
      return "fp32";
    case kBf16:
      return "bf16";
    case kFp16:
      return "fp16";
    case kE4m3:
      return "e4m3";
    case kSigned8:
      return "signed_byte";
    case kE2m1:
    case kSigned4:
    case kE8m0:
      return "byte";
  }
  throw std::logic_error("unknown number type");
}

Json json_of(const formats::FormatInfo& info) {
  constexpr std::array kScalings = {"", "tensor", "row", "group", "block"};
  Json tokens = Json::array();
  for (int index = 0; index < formats::kFormatCount; ++index) {
    const auto format = static_cast<Format>(index);
    if (info.tokens.has(format)) tokens.push_back(formats::format_info(format).name);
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

std::string list_formats(Call& /*call*/) {
  Json items;
  for (int index = 0; index < formats::kFormatCount; ++index) {
    items.push_back(json_of(formats::format_info(static_cast<Format>(index))));
  }
  return text_of(
      {{"formats", items},
       {"packed8_tokens", formats::format_info(formats::kPacked8Tokens).name},
       {"packed_marks",
        {{"packed16", packed::row_mark(false, false)}, {"packed8", packed::row_mark(true, false)}}},
       {"limits",
        {{"rows", kMaxRows},
         {"columns", kMaxColumns},
         {"depth", kMaxDepth},
         {"batches", kMaxBatches},
         {"experts", kMaxExperts},
         {"top_k", kMaxTopK},
         {"shared_experts", kMaxSharedExperts},
         {"tile_rows", kMaxTileRows}}}});
}

Json json_of(const Component& component) {
  return {{"usable", component.usable}, {"description", component.description}};
}

std::string describe_system(Call& /*call*/) {
  const SystemInfo info = system_info();
  Json devices = Json::array();
  for (const Component& device : info.devices) devices.push_back(json_of(device));
  return text_of({{"driver", json_of(info.driver)},
                  {"compiler", json_of(info.compiler)},
                  {"blas", json_of(info.blas)},
                  {"devices", devices},
                  {"cache_directory", info.cache_directory}});
}

std::string count_kernels(Call& /*call*/) {
  const KernelCounts counts = kernel_counts();
  return text_of({{"compiled", counts.compiled},
                  {"read_from_disk", counts.read_from_disk},
                  {"loaded", counts.loaded}});
}

// For each function, its arguments: their kind, their scope, and whether they are written.
std::string list_options(Call& /*call*/) {
  constexpr std::array kScopes = {"internal", "setting", "call"};
  Json functions;
  for (const Function* function : Function::all()) {
    Call listing(function->label, {}, Call::Mode::kList);
    if (function->reader != nullptr) function->reader(listing);
    Json& options = functions[function->name] = Json::object();
    for (const auto& [name, kind, scope, access] : listing.listed) {
      options[name] = {kind, kScopes[static_cast<int>(scope)], access == Access::kWritten};
    }
  }
  return text_of(functions);
}

std::string tell_version(Call& /*call*/) { return text_of(version()); }

const Function kFunctions[] = {
    {"formats", "formats", list_formats},
    {"system_info", "system_info", describe_system},
    {"kernel_counts", "kernel_counts", count_kernels},
    {"options", "options", list_options},
    {"version", "version", tell_version},
};

}  // namespace

std::string json_strings(const std::vector<std::string>& texts) { return text_of(texts); }

}  // namespace narrowmm::pytorch
