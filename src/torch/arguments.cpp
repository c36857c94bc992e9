#include "torch/arguments.h"

#include <algorithm>

#include "core/error.h"
#include "numerics/addressing.h"

namespace narrowmm::pytorch {
namespace {

const Role kAlpha{"alpha"};
const Role kBeta{"beta"};
const Role kLimit{"limit"};
const Role kActivationInputScale{"activation_input_scale"};
const Role kBatchInvariant{"batch_invariant"};
const Role kFastAccum{"fast_accum"};
const Role kConfig{"config"};
const Role kTopK{"top_k"};
const Role kRoutingBias{"routing_bias"};
const Role kGroups{"groups"};
const Role kTopGroups{"top_groups"};
const Role kRoutingScale{"routing_scale"};
const Role kNumExperts{"num_experts"};
const Role kExpertOffset{"expert_offset"};
const Role kExpertMap{"expert_map"};
const Role kSharedExperts{"shared_experts"};

}  // namespace

Projection read_projection(Call& call, const Role& weights, const Role& bias,
                           const Role& channel_scale) {
  if (!call.has(weights)) {
    if (call.has(bias) || call.has(channel_scale)) {
      refuse(call.function, "{} has no effect without {}",
             call.has(bias) ? bias.name : channel_scale.name, weights.name);
    }
    return {};
  }
  Projection projection{call.matrix(weights, Leading::kBatches, true)};
  const int64_t batches = projection.weights.batches;
  const int64_t rows = formats::stored_rows(projection.weights);
  projection.bias = call.vector(bias, batches, rows);
  projection.channel_scale = call.vector(channel_scale, batches, rows);
  return projection;
}

Activation read_activation(Call& call, int64_t batches, ActivationKind if_absent) {
  Activation activation{
      .kind = call.has(kActivation) ? activation_kind(call.text(kActivation).c_str()) : if_absent,
      .alpha = call.per_batch(kAlpha, batches, 1),
      .beta = call.per_batch(kBeta, batches, 0),
      .limit = call.per_batch(kLimit, batches, kNoLimit),
      .input_scale = call.per_batch(kActivationInputScale, batches, 1),
  };
  activation.limit.value = std::min(activation.limit.value, kNoLimit);
  return activation;
}

GemmOptions read_options(const Call& call) {
  return {call.flag(kBatchInvariant), call.flag(kFastAccum), call.text(kConfig)};
}

Routing read_routing(Call& call, int64_t experts) {
  return {
      .method = call.has(kMethod) ? routing_method(call.text(kMethod).c_str()) : Routing{}.method,
      .top_k = call.count(kTopK, 1),
      .bias = call.vector(kRoutingBias, 1, experts),
      .groups = call.count(kGroups, 1),
      .top_groups = call.count(kTopGroups, 1),
      .scale = static_cast<float>(call.number(kRoutingScale, 1)),
  };
}

int32_t read_shared_experts(const Call& call) { return call.count(kSharedExperts, 0); }

Placement read_placement(Call& call, int64_t experts) {
  const auto narrowed = [](int64_t count) {
    return static_cast<int32_t>(std::clamp<int64_t>(count, INT32_MIN, INT32_MAX));
  };
  Placement placement;
  placement.shared_experts = read_shared_experts(call);
  placement.local_experts = narrowed(experts - placement.shared_experts);
  placement.expert_offset = call.count(kExpertOffset, 0);
  const int64_t known = call.has(kExpertMap)
                            ? call.tensor(kExpertMap).numel()
                            : int64_t{placement.expert_offset} + placement.local_experts;
  placement.num_experts = call.count(kNumExperts, narrowed(known));
  placement.expert_map = call.integers(kExpertMap, placement.num_experts);
  return placement;
}

Vector read_slot_weights(Call& call, const Role& like) {
  if (!call.has(kWeights)) return {};
  const Tensor& weights = call.contiguous(kWeights);
  const Tensor& slots = call.tensor(like);
  const std::optional<Format> format = float_format(weights.dtype);
  if (!format) {
    refuse(call.function, "weights is {}, expected torch.float32, torch.bfloat16 or torch.float16",
           dtype_name(weights.dtype));
  }
  if (!std::ranges::equal(weights.sizes, slots.sizes)) {
    refuse(call.function, "weights has shape {}, expected {} like {}", weights.shape(),
           slots.shape(), like.name);
  }
  return {weights.data, *format};
}

Choices read_choices(Call& call) {
  const Tensor& ids = call.contiguous(kIds);
  const bool wide = ids.dtype == aoti_torch_dtype_int64();
  if (!wide && ids.dtype != aoti_torch_dtype_int32()) {
    refuse(call.function, "ids is {}, expected torch.int32 or torch.int64", dtype_name(ids.dtype));
  }
  if (ids.dims() == 0 || ids.sizes.back() < 1 || ids.sizes.back() > INT32_MAX) {
    refuse(call.function, "ids has shape {}, expected [tokens, top_k]", ids.shape());
  }
  return {ids.data, wide, read_slot_weights(call, kIds), call.flag(kPackedIds)};
}

}  // namespace narrowmm::pytorch
