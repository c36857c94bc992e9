#include "tuning/backend.h"

#include <algorithm>
#include <atomic>
#include <mutex>
#include <stdexcept>

#include "cuda/plan/backend.h"
#include "cuda/runtime/plan.h"
#include "cuda/runtime/settings.h"
#include "cuda/runtime/stream.h"
#include "numerics/formats/format_list.h"
#include "tuning/problem.h"
#include "tuning/search.h"
#include "tuning/winners.h"

namespace narrowmm {
namespace {

thread_local TuningScope* active_scope = nullptr;

}  // namespace

TuningScope::TuningScope(Progress progress) : progress_(std::move(progress)), outer_(active_scope) {
  active_scope = this;
}

TuningScope::~TuningScope() { active_scope = outer_; }

struct TuningScopeAccess {
  static const TuningScope::Progress& progress() { return active_scope->progress_; }

  static void note(const TuningResult& result) {
    for (TuningScope* scope = active_scope; scope != nullptr; scope = scope->outer_) {
      std::vector<TuningResult>& results = scope->results_;
      if (std::find(results.begin(), results.end(), result) == results.end()) {
        results.push_back(result);
      }
    }
  }
};

namespace tuning {
namespace {

// One name for each step of the two operations.
void run(const Context& context, const GemmArgs& args, Workspace workspace) {
  cuda::gemm(context, args, workspace);
}
void run(const Context& context, const MoeArgs& args, Workspace workspace) {
  cuda::moe(context, args, workspace);
}
void prepare(const Context& context, const GemmArgs& args) { cuda::prepare_gemm(context, args); }
void prepare(const Context& context, const MoeArgs& args) { cuda::prepare_moe(context, {args}); }
auto configs(const Context& context, const GemmArgs& args) {
  return cuda::gemm_configs(context, args);
}
auto configs(const Context& context, const MoeArgs& args) {
  return cuda::moe_configs(context, args);
}

bool is_open(const GemmOptions& options) {
  return options.config.empty() && !options.batch_invariant;
}

template <class Args>
Args with_config(Args args, const std::string& config) {
  args.options.config = config;
  return args;
}

template <class Args>
std::optional<TuningResult> winner_of(const Context& context, const Args& args) {
  if (!has_winners() || !is_open(args.options)) return {};
  return find_winner(cuda::card_of(context).name, problem_name(context, args));
}

template <class Args>
std::optional<TuningResult> listed_winner_of(const Context& context, const Args& args) {
  std::optional<TuningResult> winner = winner_of(context, args);
  if (!winner) return {};
  const std::vector<std::string> valid = configs(context, args);
  return std::find(valid.begin(), valid.end(), winner->config) != valid.end() ? winner
                                                                              : std::nullopt;
}

int64_t span_bytes(const Matrix& matrix) {
  return (matrix.batches - 1) * matrix.batch_stride_bytes +
         (matrix.rows - 1) * matrix.row_stride_bytes +
         (matrix.columns * formats::format_info(matrix.format).bits + 7) / 8;
}

// Trials write to a buffer of their own, aligned like `out`, which may be the input.
template <class Args>
std::optional<TuningResult> tune(const Context& context, const Args& args, Workspace workspace) {
  constexpr int64_t kAlignment = 256;
  const cuda::DeviceBuffer buffer(context, span_bytes(args.out) + kAlignment);
  Args trial = args;
  trial.out.data =
      static_cast<char*>(buffer.data()) + reinterpret_cast<uintptr_t>(args.out.data) % kAlignment;
  const Candidates candidates{
      .problem = problem_name(context, args),
      .configs = configs(context, args),
      .prepare = [&](const std::string& config) { prepare(context, with_config(trial, config)); },
      .run =
          [&](const std::string& config) { run(context, with_config(trial, config), workspace); }};
  return search(context, candidates, TuningScopeAccess::progress());
}

template <class Args>
void tune_if_new(const Context& context, const Args& args, Workspace workspace) {
  // Two searches at once would spoil each other's times.
  static std::recursive_mutex mutex;
  const std::lock_guard lock(mutex);
  std::optional<TuningResult> winner = listed_winner_of(context, args);
  if (!winner) {
    winner = tune(context, args, workspace);
    if (winner) keep_winner(cuda::card_of(context).name, *winner);
  }
  if (winner) TuningScopeAccess::note(*winner);
}

// A winner stands for a bucket of shapes, and comes from a file. The backend checks it against the
// real call, like any forced config, before it launches anything.
template <class Args>
void run_winner(const Context& context, const Args& args, Workspace workspace) {
  const std::optional<TuningResult> winner = winner_of(context, args);
  if (!winner) return run(context, args, workspace);
  try {
    run(context, with_config(args, winner->config), workspace);
  } catch (const std::invalid_argument& error) {
    run(context, args, workspace);  // throws again if the fault is the caller's
    static std::atomic_flag warned;
    if (warned.test_and_set()) return;
    cuda::print_line("warning: using the default in place of the tuned config for " +
                     winner->problem + ": " + error.what());
  }
}

template <class Args>
void run_tuned(const Context& context, const Args& args, Workspace workspace) {
  if (cuda::settings().log) {
    cuda::print_line(problem_name(context, args) + " with " + std::to_string(args.out.rows) +
                     " rows");
  }
  if (active_scope != nullptr && is_open(args.options) && !cuda::is_capturing(context)) {
    tune_if_new(context, args, workspace);
  }
  run_winner(context, args, workspace);
}

}  // namespace

std::optional<uint64_t> epoch() {
  if (active_scope != nullptr || cuda::settings().log) return {};
  return winner_changes();
}

void gemm(const Context& context, const GemmArgs& args, Workspace workspace) {
  run_tuned(context, args, workspace);
}

void moe(const Context& context, const MoeArgs& args, Workspace workspace) {
  run_tuned(context, args, workspace);
}

void prepare_gemm(const Context& context, const GemmArgs& args) {
  prepare(context, args);
  if (const auto winner = listed_winner_of(context, args)) {
    prepare(context, with_config(args, winner->config));
  }
}

void prepare_moe(const Context& context, const std::vector<MoeArgs>& calls) {
  std::vector<MoeArgs> all = calls;
  for (const MoeArgs& args : calls) {
    if (const auto winner = listed_winner_of(context, args)) {
      all.push_back(with_config(args, winner->config));
    }
  }
  cuda::prepare_moe(context, all);
}

int64_t gemm_grid_blocks(const Context& context, const GemmArgs& args) {
  const auto winner = listed_winner_of(context, args);
  return cuda::gemm_grid_blocks(context, winner ? with_config(args, winner->config) : args);
}

}  // namespace tuning
}  // namespace narrowmm
