#include "tuning/tuning_file.h"

#include <filesystem>
#include <nlohmann/json.hpp>

#include "cuda/runtime/files.h"
#include "cuda/runtime/settings.h"

namespace narrowmm::tuning {
namespace {

using Json = nlohmann::json;
using State = FileContents::State;

Entry entry_of(const Json& item) {
  const auto text = [&](const char* name) { return item.at(name).get<std::string>(); };
  return {text("card"),
          text("library"),
          {text("problem"), text("config"), item.value("microseconds", 0.0),
           item.value("default_microseconds", 0.0)}};
}

// Throws if the file is there but cannot be read.
FileContents read_contents(const std::string& path) {
  if (const auto text = cuda::read_file(path, cuda::Trust::kAnyFile)) return parse_entries(*text);
  if (std::filesystem::exists(path)) throw std::runtime_error("it is not a readable file");
  return {};
}

void merge_entry(const std::string& path, const Entry& entry) {
  // The lock has a file of its own, because the tuning file is replaced. Where locks are not
  // supported, a race can lose a winner but cannot damage the file.
  const cuda::File lock = cuda::lock_file(path + ".lock");
  FileContents contents = read_contents(path);
  if (contents.state == State::kNewer) throw std::runtime_error(contents.fault);
  if (contents.state == State::kDamaged) {
    std::string kept = path + ".damaged";
    while (std::filesystem::exists(kept)) kept += "~";
    std::filesystem::rename(path, kept);
    cuda::print_line("warning: the damaged tuning file is now " + kept);
  }
  std::erase_if(contents.entries, [&](const Entry& old) {
    return old.card == entry.card && old.library == entry.library &&
           old.result.problem == entry.result.problem;
  });
  contents.entries.push_back(entry);
  cuda::replace_file(path, format_entries(contents.entries), cuda::Trust::kAnyFile);
}

}  // namespace

FileContents parse_entries(std::string_view text) {
  if (text.find_first_not_of(" \t\r\n") == std::string_view::npos) return {};
  try {
    const Json document = Json::parse(text);
    const Json& version = document.at("narrowmm_tuning");
    if (version.is_number() && version > kFileVersion) {
      return {State::kNewer, {}, "its format, " + version.dump() + ", needs a newer narrowmm"};
    }
    const Json& items = document.at("entries");
    if (!version.is_number() || version != kFileVersion || !items.is_array()) {
      return {State::kDamaged, {}, "expected \"narrowmm_tuning\": 1 and a list of \"entries\""};
    }
    FileContents contents;
    for (const Json& item : items) contents.entries.push_back(entry_of(item));
    return contents;
  } catch (const Json::exception& error) {
    return {State::kDamaged, {}, error.what()};
  }
}

std::string format_entries(const std::vector<Entry>& entries) {
  Json items = Json::array();
  for (const Entry& entry : entries) {
    items.push_back({{"card", entry.card},
                     {"library", entry.library},
                     {"problem", entry.result.problem},
                     {"config", entry.result.config},
                     {"microseconds", entry.result.microseconds},
                     {"default_microseconds", entry.result.default_microseconds}});
  }
  const Json document{{"narrowmm_tuning", kFileVersion}, {"entries", items}};
  return document.dump(2, ' ', false, Json::error_handler_t::replace) + "\n";
}

std::vector<Entry> load_entries(const std::string& path) {
  try {
    FileContents contents = read_contents(path);
    if (contents.state != State::kGood) throw std::runtime_error(contents.fault);
    return std::move(contents.entries);
  } catch (const std::runtime_error& error) {
    cuda::print_line("warning: ignoring the tuning file " + path + ": " + error.what());
    return {};
  }
}

void save_entry(const std::string& path, const Entry& entry) {
  try {
    // A link is followed, not replaced.
    merge_entry(std::filesystem::weakly_canonical(path), entry);
  } catch (const std::runtime_error& error) {
    cuda::print_line("warning: a tuned config was not saved in " + path + ": " + error.what());
  }
}

}  // namespace narrowmm::tuning
