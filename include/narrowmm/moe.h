// A whole Mixture-of-Experts layer: route, sort, two GEMMs and the weighted sum.
#pragma once

#include <optional>

#include "narrowmm/gemm.h"
#include "narrowmm/routing.h"

namespace narrowmm {

struct MoeArgs {
  // [tokens, H]: BF16, FP16, or already in act_format.
  Matrix x;
  // Either logits [tokens, num_experts] for `routing`, or choices, with routing.top_k.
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
};

// Enough for x.rows tokens or fewer, with any routing and config.
int64_t moe_workspace_bytes(const Context& context, const MoeArgs& args);
void moe(const Context& context, const MoeArgs& args, Workspace workspace);

// Compiles and loads what moe() needs for x.rows tokens or fewer, from logits or choices.
// No pointer is followed.
void prepare_moe(const Context& context, const MoeArgs& args);

// Valid configs, best first by the cost model.
std::vector<std::string> moe_configs(const Context& context, const MoeArgs& args);

}  // namespace narrowmm
