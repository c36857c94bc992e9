// Gradients through frozen weights. Quantising a token counts as the identity.
//
// The weights are expanded to BF16 a slab at a time, and multiplied in BF16 with FP32 sums. Every
// sum has a fixed order, so reruns give the same bits.
#pragma once

#include "narrowmm/moe.h"

namespace narrowmm {

// The gradient of a GEMM's x: out = gradient * weights, for each batch.
struct GemmBackwardArgs {
  Projection up;    // [batches, n, k]. The bias is not read.
  Matrix gradient;  // BF16 [batches, rows, n]
  Matrix out;       // [batches, rows, k] in FP32, BF16 or FP16
  bool batch_invariant = false;
  // The most that a slab takes, unless 256 columns of one matrix take more. 0 stands for a quarter
  // of the weights in BF16, but at least 16 MiB and at most 1 GiB.
  int32_t slab_bytes = 0;
};

int64_t gemm_backward_workspace_bytes(const Context& context, const GemmBackwardArgs& args);
void gemm_backward(const Context& context, const GemmBackwardArgs& args, Workspace workspace);

// The gradient of what a GEMM's activation took.
struct ActivationBackwardArgs {
  Activation activation;
  PerBatch output_scale{1};
  // [batches, rows, n] in FP32, BF16 or FP16: what it took, and the gradient of what it gave.
  Matrix gate;
  Matrix up;
  Matrix gradient;
  Matrix out;  // [batches, rows, n], or 2n with the gate's columns first
};

void activation_backward(const Context& context, const ActivationBackwardArgs& args);

// The gradient of route()'s logits, from that of its weights. The choice itself has none.
struct RouteBackwardArgs {
  Routing routing;
  Matrix logits;
  const int32_t* ids = nullptr;     // [tokens, top_k]; those out of range are skipped
  const float* gradient = nullptr;  // [tokens, top_k]
  float* out = nullptr;             // [tokens, experts]
};

void route_backward(const Context& context, const RouteBackwardArgs& args);

struct MoeBackwardArgs {
  // A call that has run with LastStage::kExperts, with saved_gate and saved_up, and with chosen_ids
  // unless it had choices. None of its memory is written now. Its `out` is read only for
  // slot_weights_gradient, and the values of its `x` only for input_weights_gradient.
  MoeArgs layer;
  Matrix gradient;               // BF16 [tokens, at most H]: that of finalize()'s result
  Matrix intermediate_gradient;  // [slots, I]: that of saved_intermediate; may be absent
  // [slots]: what multiplied each slot's token, which is its routing weight with scale_on_input,
  // times its token_scale. Null means 1.
  const float* input_weights = nullptr;
  int32_t slab_bytes = 0;  // as for a GEMM; the quarter is that of gate and up

  // Outputs, each of which may be absent. The two after the first need it.
  Matrix sums_gradient;  // BF16 [slots, I], or 2I with the gate's first: that of the addends
  Matrix x_gradient;     // [tokens, H] in FP32, BF16 or FP16
  float* input_weights_gradient = nullptr;  // [slots]
  float* slot_weights_gradient = nullptr;   // [slots]
};

int64_t moe_backward_workspace_bytes(const Context& context, const MoeBackwardArgs& args);
void moe_backward(const Context& context, const MoeBackwardArgs& args, Workspace workspace);

}  // namespace narrowmm
