// The activations and routing methods that the library has, as JSON.
#include <nlohmann/json.hpp>

#include "core/limits.h"
#include "numerics/activations/activation_list.h"
#include "numerics/routing/methods.h"
#include "torch/function.h"

namespace narrowmm::pytorch {
namespace {

using Json = nlohmann::json;

std::string list_activations(Call& /*call*/) {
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
  return items.dump();
}

std::string list_routing_methods(Call& /*call*/) {
  Json items;
  for (const formats::MethodInfo& info : formats::kMethods) {
    items.push_back({{"name", info.name},
                     {"takes_bias", info.takes_bias()},
                     {"most_groups", info.takes_groups() ? kMaxExperts / 2 : 1},
                     {"most_top_k", info.one_expert ? 1 : kMaxTopK}});
  }
  return items.dump();
}

const Function kFunctions[] = {
    {"activations", "activations", list_activations},
    {"routing_methods", "routing_methods", list_routing_methods},
};

}  // namespace
}  // namespace narrowmm::pytorch
