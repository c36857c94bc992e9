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
  std::map<std::string, std::map<std::string, TuningResult>> by_card;
  std::atomic<bool> any = false;
  std::atomic<uint64_t> changes = 0;

  explicit Winners(const std::string& file) { read(file); }

  void read(const std::string& file) {
    const std::lock_guard lock(mutex);
    path = file.empty() ? file : std::filesystem::absolute(file).string();
    by_card.clear();
    for (const Entry& entry : path.empty() ? std::vector<Entry>() : load_entries(path)) {
      if (entry.library == version()) by_card[entry.card][entry.result.problem] = entry.result;
    }
    any = !by_card.empty();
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
  const auto of_card = all.by_card.find(card);
  if (of_card == all.by_card.end()) return {};
  const auto found = of_card->second.find(problem);
  if (found == of_card->second.end()) return {};
  return found->second;
}

void keep_winner(const std::string& card, const TuningResult& result) {
  Winners& all = winners();
  std::unique_lock lock(all.mutex);
  all.by_card[card][result.problem] = result;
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
