// The backwards of a GEMM, of its activation, and of routing.
#include "ops/backward/checks.h"
#include "ops/backward/slabs.h"
#include "ops/checks.h"
#include "ops/options.h"

namespace narrowmm {
namespace {

using namespace ops;

constexpr const char* kGemm = "gemm_backward";

// Returns whether there is anything to do.
bool check_gemm(const Context& context, const GemmBackwardArgs& args) {
  check_context(kGemm, context);
  check_values(kGemm, table_of(args));
  check_not_flat({kGemm, "w"}, args.up.weights);
  const Matrix& weights = args.up.weights;
  const int64_t rows = args.gradient.rows;
  check_bf16({kGemm, "gradient"}, args.gradient);
  check_floats({kGemm, "gradient"}, args.gradient, weights.batches, rows, weights.rows,
               "a column for each row of the weights");
  check_floats({kGemm, "out"}, args.out, weights.batches, rows, weights.columns, "that of x");
  return !is_empty(args.out);
}

Slabs slabs_of(const Context& context, const GemmBackwardArgs& args) {
  return {context,
          {},
          args.up,
          SlabProduct{.x = args.gradient, .out = args.out, .batch_invariant = args.batch_invariant},
          slab_budget(args.slab_bytes, {}, args.up)};
}

}  // namespace

int64_t gemm_backward_workspace_bytes(const Context& context, const GemmBackwardArgs& args) {
  return check_gemm(context, args) ? slabs_of(context, args).workspace_bytes() : 0;
}

void gemm_backward(const Context& context, const GemmBackwardArgs& args, Workspace workspace) {
  check_runnable(kGemm, context);
  if (!check_gemm(context, args)) return;
  check_memory(kGemm, table_of(args), workspace);
  const Slabs slabs = slabs_of(context, args);
  check_workspace_size(kGemm, workspace, slabs.workspace_bytes());
  slabs.multiply(workspace);
}

void activation_backward(const Context& context, const ActivationBackwardArgs& args) {
  constexpr const char* kFunction = "activation_backward";
  check_runnable(kFunction, context);
  check_values(kFunction, table_of(args));
  check_activation(kFunction, args.activation);
  const Matrix& up = args.up;
  const bool gated = is_gated(args.activation.kind);
  const auto check = [&](const char* name, const Matrix& matrix, int parts) {
    check_floats({kFunction, name}, matrix, up.batches, up.rows, parts * up.columns,
                 "it follows from up");
  };
  check("up", up, 1);
  check("gradient", args.gradient, 1);
  check("out", args.out, gated ? 2 : 1);
  if (gated) check("gate", args.gate, 1);
  if (is_empty(up)) return;
  check_memory(kFunction, table_of(args));
  run_step(context,
           formats::ActivationGradient{args.activation, args.output_scale,
                                       gated ? args.gate : Matrix{}, up, args.gradient, args.out});
}

void route_backward(const Context& context, const RouteBackwardArgs& args) {
  constexpr const char* kFunction = "route_backward";
  check_runnable(kFunction, context);
  check_routing(kFunction, args.routing, args.logits);
  if (args.logits.rows == 0) return;
  check_pointer({kFunction, "ids"}, args.ids, sizeof(int32_t));
  check_pointer({kFunction, "gradient"}, args.gradient, sizeof(float));
  check_pointer({kFunction, "out"}, args.out, sizeof(float));
  check_memory(kFunction, table_of(args));
  const Routing& routing = args.routing;
  run_step(context,
           formats::LogitGradient{formats::routing_rule(routing), routing.top_k, routing.scale,
                                  args.logits, args.ids, args.gradient, args.out});
}

}  // namespace narrowmm
