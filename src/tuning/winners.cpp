#include "tuning/winners.h"

#include <atomic>
#include <filesystem>
#include <map>
#include <mutex>
#include <shared_mutex>

#include "cuda/runtime/settings.h"
#include "narrowmm/system.h"
#include "tuning/tuning_file.h"

namespace narrowmm::tuning {
namespace {

std::string default_path() {
  if (auto chosen = cuda::environment("NARROWMM_TUNING_FILE"); !chosen.empty()) return chosen;
  const std::string& folder = cuda::settings().cache_directory;
  return folder.empty() ? "" : folder + "/tuning.json";
}

struct Winners {
  std::shared_mutex mutex;
  std::string path;
  std::map<std::pair<std::string, std::string>, TuningResult> results;  // by card and problem
  std::atomic<bool> any = false;
  std::atomic<uint64_t> changes = 0;

  explicit Winners(const std::string& file) { read(file); }

  void read(const std::string& file) {
    const std::lock_guard lock(mutex);
    path = file.empty() ? file : std::filesystem::absolute(file).string();
    results.clear();
    for (const Entry& entry : path.empty() ? std::vector<Entry>() : load_entries(path)) {
      if (entry.library == version()) results[{entry.card, entry.result.problem}] = entry.result;
    }
    any = !results.empty();
    ++changes;
  }
};

Winners& winners() {
  static Winners* const instance = new Winners(default_path());
  return *instance;
}

}  // namespace

bool has_winners() { return winners().any; }

uint64_t winner_changes() { return winners().changes; }

std::optional<TuningResult> find_winner(const std::string& card, const std::string& problem) {
  Winners& all = winners();
  const std::shared_lock lock(all.mutex);
  const auto found = all.results.find({card, problem});
  if (found == all.results.end()) return {};
  return found->second;
}

void keep_winner(const std::string& card, const TuningResult& result) {
  Winners& all = winners();
  std::unique_lock lock(all.mutex);
  all.results[{card, result.problem}] = result;
  all.any = true;
  ++all.changes;
  const std::string path = all.path;
  lock.unlock();
  if (!path.empty()) save_entry(path, {card, version(), result});
}

}  // namespace narrowmm::tuning

std::string narrowmm::tuning_file() {
  const std::shared_lock lock(tuning::winners().mutex);
  return tuning::winners().path;
}

void narrowmm::use_tuning_file(const std::string& path) { tuning::winners().read(path); }
