// The sizes that several functions derive alike from their tensors' shapes.
#pragma once

#include <algorithm>

#include "torch/call.h"

namespace narrowmm::pytorch {

inline int32_t narrowed(int64_t count) {
  return static_cast<int32_t>(std::clamp<int64_t>(count, INT32_MIN, INT32_MAX));
}

// The last dimension of a tensor that has one entry for each choice, or each slot, of each token.
inline int32_t entries_per_token(const Call& call, const char* name) {
  const Tensor& entries = call.tensor(name);
  if (entries.dims() == 0 || entries.sizes.back() < 1) {
    refuse(call.function, "{} has shape {}, expected [tokens, top_k]", name, entries.shape());
  }
  if (call.has("weights") && !std::ranges::equal(call.tensor("weights").sizes, entries.sizes)) {
    refuse(call.function, "weights has shape {}, expected {} like {}",
           call.tensor("weights").shape(), entries.shape(), name);
  }
  return narrowed(entries.sizes.back());
}

inline bool has_wide_ids(const Call& call) {
  return call.tensor("ids").dtype == aoti_torch_dtype_int64();
}

// For a call that does not give num_experts.
inline int32_t known_experts(const Call& call, const Placement& placement) {
  return narrowed(call.has("expert_map")
                      ? call.tensor("expert_map").numel()
                      : int64_t{placement.expert_offset} + placement.local_experts);
}

inline void size_placement(const Call& call, MoeArgs& layer) {
  Placement& placement = layer.placement;
  placement.local_experts = narrowed(layer.up.weights.batches - placement.shared_experts);
  placement.num_experts = known_experts(call, placement);
}

}  // namespace narrowmm::pytorch
