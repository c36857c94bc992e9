// Activations by name, and the check of one against what its kind takes.
#include <string_view>

#include "numerics/activations/activation_list.h"
#include "ops/checks.h"

namespace narrowmm {

ActivationKind activation_kind(const char* name) {
  std::string names;
  for (int index = 0; index < formats::kActivationCount; ++index) {
    const auto kind = static_cast<ActivationKind>(index);
    const std::string_view known = formats::activation_info(kind).name;
    if (known == name) return kind;
    names += fmt::format("{}{}", index == 0 ? "" : ", ", known);
  }
  refuse("activation_kind", "name is '{}', expected one of {}", name, names);
}

bool is_gated(ActivationKind kind) {
  ops::check_range({"is_gated", "kind"}, static_cast<int>(kind), 0, formats::kActivationCount - 1);
  return formats::activation_info(kind).gated;
}

void ops::check_activation(const char* function, const Activation& activation) {
  const formats::ActivationInfo info = formats::activation_info(activation.kind);
  const auto check = [&](const char* name, const PerBatch& number, formats::Takes takes,
                         float usual) {
    if (takes == formats::Takes::kNothing && (number.values != nullptr || number.value != usual)) {
      refuse(function, "{} has no effect on the activation {}", name, info.name);
    }
    if (takes == formats::Takes::kPositive && number.values == nullptr && !(number.value > 0)) {
      refuse(function, "{} is {}, expected a positive number", name, number.value);
    }
  };
  const formats::ActivationNumbers usual;
  check("alpha", activation.alpha, info.alpha, usual.alpha);
  check("beta", activation.beta, info.beta, usual.beta);
  check("limit", activation.limit, info.limit, usual.limit);
}

}  // namespace narrowmm
