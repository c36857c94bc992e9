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
      if (std::ranges::count(scope->results_, result) == 0) scope->results_.push_back(result);
    }
  }
};

namespace tuning {
namespace {

bool is_open(const GemmOptions& options) {
  return options.config.empty() && !options.batch_invariant;
}
bool is_open(const GemmArgs& args) { return is_open(args.options); }
bool is_open(const MoeArgs& args) {
  return is_open(args.options) && args.last_stage != LastStage::kRouter;
}

template <class Args>
cuda::Plan plan_with(const Context& context, Args args, const std::string& config) {
  args.options.config = config;
  return cuda::plan_call(context, args);
}

template <class Args>
std::optional<TuningResult> winner_of(const Context& context, const Args& args) {
  if (!has_winners() || !is_open(args)) return {};
  return find_winner(cuda::card_of(context).name, problem_name(context, args));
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
  const Candidates candidates{problem_name(context, args), cuda::list_configs(context, args),
                              std::bind_front(plan_with<Args>, context, trial)};
  return search(context, candidates, workspace, TuningScopeAccess::progress());
}

template <class Args>
void tune_if_new(const Context& context, const Args& args, Workspace workspace) {
  // Two searches at once would spoil each other's times.
  static std::recursive_mutex mutex;
  const std::lock_guard lock(mutex);
  std::optional<TuningResult> winner = winner_of(context, args);
  if (!winner || std::ranges::count(cuda::list_configs(context, args), winner->config) == 0) {
    winner = tune(context, args, workspace);
    if (winner) keep_winner(cuda::card_of(context).name, *winner);
  }
  if (winner) TuningScopeAccess::note(*winner);
}

}  // namespace

// A winner stands for a bucket of shapes, and comes from a file, so it is checked against the real
// call like any forced config.
template <class Args>
cuda::Plan plan(const Context& context, const Args& args) {
  const std::optional<TuningResult> winner = winner_of(context, args);
  if (!winner) return cuda::plan_call(context, args);
  try {
    return plan_with(context, args, winner->config);
  } catch (const std::invalid_argument& error) {
    cuda::Plan usual = cuda::plan_call(context, args);  // throws again if the fault is the caller's
    static std::atomic_flag warned;
    if (!warned.test_and_set()) {
      cuda::print_line("warning: using the default in place of the tuned config for " +
                       winner->problem + ": " + error.what());
    }
    return usual;
  }
}

template <class Args>
void run(const Context& context, const Args& args, Workspace workspace) {
  if (cuda::settings().log) {
    cuda::print_line(problem_name(context, args) + " with " + std::to_string(args.out.rows) +
                     " rows");
  }
  if (active_scope != nullptr && is_open(args) && !cuda::is_capturing(context)) {
    tune_if_new(context, args, workspace);
  }
  plan(context, args).run(workspace);
}

// A winner may not suit every call of its bucket, so the defaults are prepared too.
template <class Args>
void prepare(const Context& context, const std::vector<Args>& calls) {
  std::vector<cuda::Plan> plans;
  for (const Args& args : calls) {
    plans.push_back(cuda::plan_call(context, args));
    const std::optional<TuningResult> winner = winner_of(context, args);
    if (!winner) continue;
    try {
      plans.push_back(plan_with(context, args, winner->config));
    } catch (const std::invalid_argument&) {  // NOLINT(bugprone-empty-catch): a real call warns
    }
  }
  cuda::Plan::prepare(plans);
}

std::optional<uint64_t> epoch() {
  if (active_scope != nullptr || cuda::settings().log) return {};
  return winner_changes();
}

template cuda::Plan plan(const Context&, const GemmArgs&);
template cuda::Plan plan(const Context&, const MoeArgs&);
template void run(const Context&, const GemmArgs&, Workspace);
template void run(const Context&, const MoeArgs&, Workspace);
template void prepare(const Context&, const std::vector<GemmArgs>&);
template void prepare(const Context&, const std::vector<MoeArgs>&);

}  // namespace tuning
}  // namespace narrowmm
