// A whole Mixture-of-Experts layer: route, sort, two GEMMs and the weighted sum.
#pragma once

#include <optional>

#include "narrowmm/gemm.h"
#include "narrowmm/routing.h"

namespace narrowmm {

// Where a call stops, and so what it writes to `out`.
enum class LastStage : int32_t {
  kSum,      // [tokens, at most H]: the layer's output
  kExperts,  // [slots or more, at most H]: the experts' outputs, which finalize() completes
  kRouter,   // [tokens, num_experts] in FP32: the router's logits
};

// A slot is one choice of one token: slot = token * (top_k + shared_experts) + j.
struct MoeArgs {
  // [tokens, H]: BF16, FP16, or already in act_format.
  Matrix x;
  // Either logits [tokens, num_experts] for `routing`, or choices, with routing.top_k. With
  // neither, `router` makes the logits.
  Routing routing;
  Matrix logits;
  Choices choices;
  Placement placement;
  // Or no routing at all: x and out are [local experts, capacity, H], and these device counts say
  // how many rows of each expert are read and written.
  const int32_t* masked_rows = nullptr;

  // Batches: local_experts + shared_experts. gate and up are [I, H]; down is [H, I].
  Projection gate;
  Projection up;
  Projection down;
  Activation activation{ActivationKind::kSwiglu};
  PerBatch up_output_scale{1};    // multiplies the activation's result
  PerBatch down_output_scale{1};  // multiplies each expert's output

  // The format of both GEMMs' tokens. None keeps them in x's 16 bits.
  std::optional<Format> act_format;
  // kFp8 and kNvfp4: calibrated global scales. None measures one per row.
  std::optional<PerBatch> input_scale;         // a single value
  std::optional<PerBatch> intermediate_scale;  // per expert
  // The routing weight scales the first GEMM's input, not the expert's output.
  bool scale_on_input = false;

  // [tokens, at most H] in FP32, BF16 or FP16. May be x itself.
  Matrix out;
  GemmOptions options;  // config: one of moe_configs(), which names both GEMMs' configs

  // [num_experts, H] in FP32, BF16 or FP16, with a bias if any. Its logits are FP32. It needs
  // 16-bit tokens, and is not read if the call brings logits, choices or masked_rows.
  Projection router;
  float output_scale = 1;  // multiplies the routed experts' sum, and not the shared experts
  // Per row of x, which counts as multiplied by it. Not with the router.
  Vector token_scale;
  // False keeps the second GEMM's tokens in 16 bits, whatever act_format is.
  bool quantize_intermediate = true;
  // Lets the experts' outputs be added to a BF16 `out` with atomics, where that is quicker. Reruns
  // then differ in their last bits.
  bool fast_sum = false;
  // The router's logits are rounded to x's type, as a 16-bit linear layer's are, before they choose
  // experts. kRouter gives them unrounded.
  bool round_logits = false;

  // None of the rest goes with masked_rows.

  // [tokens]. A token whose byte is not 0 goes to no expert, shared or routed, and gives zeros.
  const uint8_t* padding = nullptr;
  // Outputs, contiguous [tokens, top_k]: the choices among num_experts, before output_scale. A
  // padded token has -1 and 0.
  int32_t* chosen_ids = nullptr;
  float* chosen_weights = nullptr;

  // These five are [slots, I] in FP32, BF16 or FP16, or absent if they have no columns.
  // Added to the first GEMM's results as a bias is, before the activation.
  Matrix gate_addend;
  Matrix up_addend;
  // Outputs: what the activation takes, with the addends, and what it gives, before any quantising.
  // A slot with no expert here gets zeros.
  Matrix saved_gate;
  Matrix saved_up;
  Matrix saved_intermediate;

  LastStage last_stage = LastStage::kSum;
  // Outputs of kExperts, [slots]. Rows are sorted by expert, then by slot, with no gaps; the others
  // are not written. The weights are for finalize(): they hold output_scale, and for FP16 rows a
  // power of two by which a row was divided if FP16 could not hold it.
  int32_t* slot_to_row = nullptr;  // -1 if the slot has no expert here
  float* slot_weights = nullptr;

  int32_t slots_per_token() const { return routing.top_k + placement.shared_experts; }
  // An empty matrix has no address, so its width tells.
  bool has_logits() const { return logits.data != nullptr || logits.columns != 0; }
  bool uses_router() const {
    return router.weights.columns != 0 && !has_logits() && choices.ids == nullptr &&
           masked_rows == nullptr;
  }
  Format router_format() const { return round_logits ? x.format : Format::kFp32; }
  bool opens_activation() const {
    return (gate_addend.columns | up_addend.columns | saved_gate.columns | saved_up.columns |
            saved_intermediate.columns) != 0;
  }
};

// Enough for x.rows tokens or fewer, with any routing, config, strides and alignment.
int64_t moe_workspace_bytes(const Context& context, const MoeArgs& args);
void moe(const Context& context, const MoeArgs& args, Workspace workspace);

// Compiles and loads what moe() needs for x.rows tokens or fewer, from logits, choices or the
// router, with any strides and alignment of x, logits and out. No pointer is followed.
void prepare_moe(const Context& context, const MoeArgs& args);

// Valid configs, best first by the cost model.
std::vector<std::string> moe_configs(const Context& context, const MoeArgs& args);

}  // namespace narrowmm
