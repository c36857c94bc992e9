// One way to run a GEMM or a layer. strategies.cpp lists them, and chooses among them.
#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "cuda/runtime/plan.h"
#include "narrowmm/moe.h"

namespace narrowmm::cuda {

// The arguments have been checked, and the output is not empty. An address counts only by its
// alignment and by whether it is null: it may be a slot, and is never followed.
template <class Args>
class Strategy {
 public:
  virtual ~Strategy() = default;

  // Whether `config` is the name of one of its configs, valid or not.
  virtual bool owns(std::string_view config) const = 0;
  virtual bool supports(const Context& /*context*/, const Args& /*args*/) const { return true; }

  // Enough for any of its configs, with these rows or fewer, also where it supports only fewer.
  virtual int64_t scratch_bytes(const Context& context, const Args& args) const = 0;

  // For a call that it supports: the configs worth trying, best first.
  virtual std::vector<std::string> configs(const Context& context, const Args& args) const = 0;
  // The whole call's microseconds with the best of them. The least estimate is the default.
  virtual double estimate(const Context& context, const Args& args) const = 0;

  // With args.options.config, or its best. Refuses a config that cannot run the call, with why.
  virtual Plan plan(const Context& context, const Args& args) const = 0;
};

const Strategy<GemmArgs>& tiled_gemm();
const Strategy<GemmArgs>& cublaslt_gemm();
const Strategy<MoeArgs>& decoding_layer();
const Strategy<MoeArgs>& chained_layer();

}  // namespace narrowmm::cuda
