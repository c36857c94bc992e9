#include "cuda/plan/gemm/kernel_name.h"

#include <fmt/format.h>

#include <map>

namespace narrowmm::cuda {
namespace {

// The fields that differ from a default-made struct's, as designated initialisers.
template <class Struct, class... Types>
std::string initialisers(const Struct& value, std::pair<const char*, Types Struct::*>... members) {
  static_assert(sizeof...(members) == fields::count<Struct>(), "a field is not listed");
  std::string text;
  const auto add = [&]<class Type>(const char* name, Type given, Type usual) {
    if (given == usual) return;
    if constexpr (std::is_enum_v<Type>) {
      text += fmt::format(".{0}=decltype(narrowmm::GemmKind::{0})({1}),", name,
                          static_cast<int>(given));
    } else {
      text += fmt::format(".{}={},", name, given);
    }
  };
  (add(members.first, value.*members.second, Struct{}.*members.second), ...);
  return text;
}

#define FIELD(name) std::pair<const char*, decltype(&Struct::name)>(#name, &Struct::name)

std::string text_of(const GemmKind& kind) {
  using Struct = GemmKind;
  return initialisers(kind, FIELD(weights), FIELD(source), FIELD(group_size), FIELD(may_round),
                      FIELD(long_blocks), FIELD(side_alignment), FIELD(regroups_rows),
                      FIELD(element), FIELD(fast_accum), FIELD(batch_invariant),
                      FIELD(token_group_scales), FIELD(token_row_scales), FIELD(token_vector),
                      FIELD(channel_vectors), FIELD(shared_scales), FIELD(activation),
                      FIELD(plain_activation), FIELD(out), FIELD(quantizes_groups),
                      FIELD(vector_loads), FIELD(vector_stores), FIELD(hopper), FIELD(adds_rows));
}

std::string text_of(const TileConfig& config) {
  using Struct = TileConfig;
  return initialisers(config, FIELD(tokens), FIELD(warpgroups), FIELD(slabs), FIELD(chunks),
                      FIELD(stages), FIELD(blocks_per_sm), FIELD(split), FIELD(flipped),
                      FIELD(paired));
}

#undef FIELD

}  // namespace

const KernelName& kernel_name(const GemmKind& kind, const TileConfig& config) {
  thread_local std::map<std::pair<GemmKind, TileConfig>, KernelName> names;
  KernelName& name = names[{kind, config}];
  if (name.expression.empty()) {
    name = {
        kGemmHeader,
        fmt::format("narrowmm::gemm_kernel<narrowmm::GemmKind{{{}}},narrowmm::TileConfig{{{}}}>",
                    text_of(kind), text_of(config))};
  }
  return name;
}

}  // namespace narrowmm::cuda
