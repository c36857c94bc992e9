// The JSON file of winners. docs/tuning.md shows its format.
#pragma once

#include <string_view>

#include "narrowmm/tuning.h"

namespace narrowmm::tuning {

inline constexpr int kFileVersion = 1;

struct Entry {
  std::string card;
  std::string library;
  TuningResult result;

  bool operator==(const Entry&) const = default;
};

struct FileContents {
  enum class State { kGood, kDamaged, kNewer };

  State state = State::kGood;
  std::vector<Entry> entries;  // empty unless good
  std::string fault;
};

FileContents parse_entries(std::string_view text);
std::string format_entries(const std::vector<Entry>& entries);

// A missing file is empty. One that cannot be used is too, with a warning.
std::vector<Entry> load_entries(const std::string& path);

// Merges `entry` into the file as it is now, in turn with other processes. A damaged file is first
// renamed; a newer or unreadable one is left alone. Failure is a warning.
void save_entry(const std::string& path, const Entry& entry);

}  // namespace narrowmm::tuning
