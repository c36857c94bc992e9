// The lists of strategies, and the choice among them.
#include <algorithm>
#include <array>

#include "cuda/plan/backend.h"
#include "cuda/plan/strategy.h"

namespace narrowmm::cuda {
namespace {

// The last of each list supports every call.
auto strategies(const GemmArgs& /*args*/) { return std::array{&cublaslt_gemm(), &tiled_gemm()}; }
auto strategies(const MoeArgs& /*args*/) { return std::array{&decoding_layer(), &chained_layer()}; }

// Those that support the call, best first.
template <class Args>
std::vector<const Strategy<Args>*> ranked(const Context& context, const Args& args) {
  std::vector<const Strategy<Args>*> able;
  for (const Strategy<Args>* strategy : strategies(args)) {
    if (strategy->supports(context, args)) able.push_back(strategy);
  }
  std::ranges::stable_sort(able, {}, [&](auto* each) { return each->estimate(context, args); });
  return able;
}

}  // namespace

template <class Args>
Plan plan_call(const Context& context, const Args& args) {
  const std::string& config = args.options.config;
  if (config.empty()) return ranked(context, args).front()->plan(context, args);
  const auto all = strategies(args);
  // The last one says what is wrong with a name that none of them knows.
  const auto owner =
      std::find_if(all.begin(), all.end() - 1, [&](auto* each) { return each->owns(config); });
  return (*owner)->plan(context, args);
}

template <class Args>
int64_t workspace_bytes(const Context& context, const Args& args) {
  int64_t bytes = 0;
  for (const Strategy<Args>* strategy : strategies(args)) {
    bytes = std::max(bytes, strategy->scratch_bytes(context, args));
  }
  return bytes;
}

// Each strategy's best comes before any other, so that a short search meets them all.
template <class Args>
std::vector<std::string> list_configs(const Context& context, const Args& args) {
  std::vector<std::string> names;
  ptrdiff_t bests = 0;
  for (const Strategy<Args>* strategy : ranked(context, args)) {
    const std::vector<std::string> own = strategy->configs(context, args);
    names.insert(names.begin() + bests++, own.front());
    names.insert(names.end(), own.begin() + 1, own.end());
  }
  return names;
}

template Plan plan_call(const Context&, const GemmArgs&);
template Plan plan_call(const Context&, const MoeArgs&);
template int64_t workspace_bytes(const Context&, const GemmArgs&);
template int64_t workspace_bytes(const Context&, const MoeArgs&);
template std::vector<std::string> list_configs(const Context&, const GemmArgs&);
template std::vector<std::string> list_configs(const Context&, const MoeArgs&);

}  // namespace narrowmm::cuda
