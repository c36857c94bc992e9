#include "torch/description.h"

#include <algorithm>
#include <charconv>

#include "ops/options.h"

namespace narrowmm::pytorch {
namespace {

[[noreturn]] void malformed(std::string_view piece) {
  refuse("narrowmm", "cannot understand \"{}\" in a call's description", piece);
}

// Removes and returns what comes before `separator`.
std::string_view take(std::string_view& text, char separator) {
  const std::string_view head = text.substr(0, text.find(separator));
  text.remove_prefix(std::min(head.size() + 1, text.size()));
  return head;
}

int index_in(ops::Names names, std::string_view name) {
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
    view.format = Format{index_in(ops::kFormatNames, value)};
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

}  // namespace

std::vector<Entry> read_description(const Described& call) {
  std::vector<Entry> entries;
  auto [text, inputs, outputs] = call;
  while (!text.empty()) {
    std::string_view fields = take(text, ' ');
    if (fields.empty()) continue;
    Entry& entry = entries.emplace_back();
    entry.written = fields.starts_with('>');
    entry.name = take(fields, ':').substr(entry.written ? 1 : 0);
    std::span<Tensor>& tensors = entry.written ? outputs : inputs;
    while (!fields.empty()) {
      std::string_view field = take(fields, ',');
      if (field.find('=') != std::string_view::npos) {
        const std::string_view key = take(field, '=');
        set_field(entry, key, field);
      } else {
        if (tensors.empty()) malformed(field);
        entry.parts[index_in(kPartNames, field)] = &tensors.front();
        tensors = tensors.subspan(1);
      }
    }
  }
  if (!inputs.empty() || !outputs.empty()) malformed(call.text);
  return entries;
}

}  // namespace narrowmm::pytorch
