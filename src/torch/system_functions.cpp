// What the library knows about itself and this machine, as JSON.
#include <nlohmann/json.hpp>
#include <type_traits>

#include "narrowmm/system.h"
#include "numerics/formats/format_list.h"
#include "torch/call.h"

namespace narrowmm::pytorch {
namespace {

using Json = nlohmann::json;

// Paths and the driver's messages need not be UTF-8.
std::string text_of(const Json& value) {
  return value.dump(-1, ' ', false, Json::error_handler_t::replace);
}

// The name under which Python looks up the dtype that stores a number type.
template <class Type>
const char* storage_name() {
  if (std::is_same_v<Type, formats::E4M3>) return "e4m3";
  if (std::is_same_v<Type, formats::BFloat16>) return "bf16";
  if (Type::kBits == 0) return "none";
  if (Type::kBits == 16) return "fp16";
  return Type::kBits == 32 ? "fp32" : "byte";
}

std::string list_formats(Call& /*call*/) {
  Json items;
  for (int index = 0; index < formats::kFormatCount; ++index) {
    const auto format = static_cast<Format>(index);
    const formats::FormatInfo info = formats::format_info(format);
    const auto [data, scales] = formats::visit_format(format, []<class F>(F /*trait*/) {
      return std::pair{storage_name<typename F::Element>(), storage_name<typename F::Scale>()};
    });
    items.push_back({
        {"name", info.name},
        {"bits", info.bits},
        {"data_dtype", data},
        {"scale_dtype", scales},
        {"block_rows", info.group_rows},
        {"block_columns", info.group_size == formats::kWholeRow ? 0 : info.group_size},
        {"takes_group_size", info.group_size_varies},
        {"has_global_scale", info.has_global_scale},
    });
  }
  return text_of(items);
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

std::string tell_version(Call& /*call*/) { return text_of(version()); }

const Function kFunctions[] = {
    {"formats", "formats", list_formats},
    {"system_info", "system_info", describe_system},
    {"kernel_counts", "kernel_counts", count_kernels},
    {"version", "version", tell_version},
};

}  // namespace

std::string json_strings(const std::vector<std::string>& texts) { return text_of(texts); }

}  // namespace narrowmm::pytorch
