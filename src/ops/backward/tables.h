// The arguments of each backward, as ops/options.h describes such tables.
#pragma once

#include "narrowmm/backward.h"
#include "ops/options.h"

namespace narrowmm::ops {

void walk_backward(GemmBackwardArgs& args, Options& options);
void walk_backward(ActivationBackwardArgs& args, Options& options);
void walk_backward(RouteBackwardArgs& args, Options& options);
// All but the layer's own, which must be there already.
void walk_backward(MoeBackwardArgs& args, Options& options);

template <class Args>
Table backward_table_of(const Args& args) {
  return [&args](Options& options) {
    Args copy = args;
    if constexpr (requires { copy.layer; }) table_of(copy.layer)(options);
    walk_backward(copy, options);
  };
}

}  // namespace narrowmm::ops
