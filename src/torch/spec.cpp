#include "torch/spec.h"

#include <algorithm>
#include <charconv>
#include <functional>
#include <stdexcept>
#include <unordered_map>

#include "numerics/formats/format_list.h"

namespace narrowmm::pytorch {
namespace {

constexpr size_t kMostRememberedSpecs = 4096;

std::vector<std::string_view>& role_names() {
  static std::vector<std::string_view> names;
  return names;
}

[[noreturn]] void malformed(std::string_view piece) {
  throw std::invalid_argument("narrowmm: cannot understand \"" + std::string(piece) +
                              "\" in a spec");
}

// Removes and returns what comes before `separator`.
std::string_view take(std::string_view& text, char separator) {
  const std::string_view head = text.substr(0, text.find(separator));
  text.remove_prefix(std::min(head.size() + 1, text.size()));
  return head;
}

template <class Names>
int index_in(const Names& names, std::string_view name) {
  const auto found = std::find(names.begin(), names.end(), name);
  if (found == names.end()) malformed(name);
  return static_cast<int>(found - names.begin());
}

int32_t integer(std::string_view text, int base = 10) {
  int32_t value = 0;
  const auto [end, error] = std::from_chars(text.begin(), text.end(), value, base);
  if (error != std::errc() || end != text.end()) malformed(text);
  return value;
}

std::string percent_decoded(std::string_view text) {
  std::string decoded(take(text, '%'));
  while (!text.empty()) {
    const std::string_view piece = take(text, '%');
    decoded += static_cast<char>(integer(piece.substr(0, 2), 16));
    decoded += piece.substr(2);
  }
  return decoded;
}

void set_field(Entry& entry, std::string_view key, std::string_view value) {
  constexpr std::array kLayouts = {"row_major", "column_major", "block_major",
                                   "packed16",  "packed8",      "sparse"};
  Matrix& view = entry.view;
  if (key == "value") {
    entry.text = percent_decoded(value);
    std::from_chars(value.begin(), value.end(), entry.number);
  } else if (key == "format") {
    view.format = format_named(value);
    entry.has_format = true;
  } else if (key == "layout") {
    view.layout = static_cast<Layout>(index_in(kLayouts, value));
  } else if (key == "scale_layout") {
    constexpr std::array kNames = {"linear", "128x4", "8x4"};
    view.scale_layout = static_cast<ScaleLayout>(index_in(kNames, value));
  } else if (key == "rows" || key == "columns") {
    (key == "rows" ? view.rows : view.columns) = integer(value);
    entry.has_size = true;
  } else {
    constexpr std::array kKeys = {"group_size", "row_phase", "column_phase",
                                  "first",      "step",      "shuffle"};
    const std::array targets = {&view.group_size,    &view.row_phase,    &view.column_phase,
                                &view.row_map.first, &view.row_map.step, &view.row_map.shuffle};
    *targets[index_in(kKeys, key)] = integer(value);
  }
}

Spec parse(std::string_view text) {
  constexpr std::array kParts = {"data", "scales", "global_scale", "metadata"};
  Spec spec;
  spec.slots.assign(role_names().size(), -1);
  while (!text.empty()) {
    std::string_view fields = take(text, ' ');
    if (fields.empty()) continue;
    Entry& entry = spec.entries.emplace_back();
    entry.written = fields.starts_with('>');
    entry.role = take(fields, ':').substr(entry.written ? 1 : 0);
    spec.slots[index_in(role_names(), entry.role)] = static_cast<int>(spec.entries.size()) - 1;
    while (!fields.empty()) {
      std::string_view field = take(fields, ',');
      if (field.find('=') == std::string_view::npos) {
        entry.parts[index_in(kParts, field)] = (entry.written ? spec.outputs : spec.inputs)++;
      } else {
        const std::string_view key = take(field, '=');
        set_field(entry, key, field);
      }
    }
  }
  return spec;
}

struct TextHash : std::hash<std::string_view> {
  using is_transparent = void;
};

}  // namespace

Role::Role(const char* role_name) : name(role_name) {
  std::vector<std::string_view>& names = role_names();
  index = std::find(names.begin(), names.end(), role_name) - names.begin();
  if (index == names.size()) names.emplace_back(role_name);
}

std::shared_ptr<Spec> Spec::of(std::string_view text) {
  thread_local std::unordered_map<std::string, std::shared_ptr<Spec>, TextHash, std::equal_to<>>
      remembered;
  if (const auto found = remembered.find(text); found != remembered.end()) return found->second;
  if (remembered.size() >= kMostRememberedSpecs) remembered.clear();
  return remembered.emplace(text, std::make_shared<Spec>(parse(text))).first->second;
}

Format format_named(std::string_view name) {
  for (int index = 0; index < formats::kFormatCount; ++index) {
    const auto format = static_cast<Format>(index);
    if (name == formats::format_info(format).name) return format;
  }
  malformed(name);
}

}  // namespace narrowmm::pytorch
