// What a GEMM and a layer check alike: format pairs, weights, activation and options.
#pragma once

#include "narrowmm/gemm.h"
#include "ops/views.h"

namespace narrowmm::ops {

// Refuses, with the nearest supported pair, tokens that cannot meet these weights.
void check_pair(Name weights_name, Format tokens, Format weights);

void check_projection(Name name, const Projection& projection, Format tokens);
// Also checks the activation, and that there is a gate exactly if it takes one.
void check_gate(Name up_name, const Projection& gate, const Projection& up,
                const Activation& activation, Format tokens);
// Quantised tokens must share their scale blocks' bounds with the weights.
void check_token_phase(const char* function, const Matrix& x, const Matrix& weights);
void check_options(const char* function, const Context& context, const GemmOptions& options,
                   Format tokens);

// The memory that a call writes.
struct Written {
  const char* function;
  Memory out;
  Memory scratch;

  // Checks that x and out are there, and that the workspace is apart from both.
  static Written checked(const char* function, const Matrix& x, const Matrix& out,
                         Workspace workspace);
  // Neither out nor the workspace lies in `memory`.
  void check_spares(const char* argument, const Memory& memory) const;
  // The weights are there, and are not written. Does nothing for an absent gate.
  void check_spares(const char* argument, const Projection& projection) const;
};

// The one config of the CPU backend.
inline constexpr const char* kCpuConfig = "cpu";

}  // namespace narrowmm::ops
