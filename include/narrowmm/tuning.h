// Timing configs on the GPU and remembering the winners. Nothing tunes unasked.
//
// A CUDA call with no options.config uses the winner kept for its card, library version and
// problem, if that config is valid for the call. batch_invariant calls never do.
#pragma once

#include <functional>
#include <string>
#include <vector>

namespace narrowmm {

struct TuningProgress {
  std::string problem;
  int done = 0;  // configs timed or skipped
  int total = 0;
};

struct TuningResult {
  std::string problem;
  std::string config;
  double microseconds = 0;
  double default_microseconds = 0;  // 0 if the cost model's choice did not run

  bool operator==(const TuningResult&) const = default;
};

// While one lives, this thread's gemm() and moe() calls first tune any problem that has no winner
// yet, then give their usual result. Such a call waits for the stream and allocates device memory.
// Calls under graph capture are not tuned. Scopes nest, and end on the thread that began them.
class TuningScope {
 public:
  // An exception from `progress` abandons the call.
  using Progress = std::function<void(const TuningProgress&)>;

  explicit TuningScope(Progress progress = {});
  ~TuningScope();
  TuningScope(const TuningScope&) = delete;
  TuningScope& operator=(const TuningScope&) = delete;

  // One for each problem met, whether tuned now or before.
  const std::vector<TuningResult>& results() const { return results_; }

 private:
  friend struct TuningScopeAccess;

  Progress progress_;
  std::vector<TuningResult> results_;
  TuningScope* outer_;
};

// Where the process keeps winners: NARROWMM_TUNING_FILE, or tuning.json in the cache folder.
std::string tuning_file();
// Forgets the winners in memory and reads this file's. An empty path keeps winners in memory only.
void use_tuning_file(const std::string& path);

}  // namespace narrowmm
