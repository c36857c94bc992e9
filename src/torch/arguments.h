// The roles that several functions share, and the structs that they make up.
#pragma once

#include "narrowmm/moe.h"
#include "torch/call.h"

namespace narrowmm::pytorch {

inline const Role kGate{"gate"};
inline const Role kGateBias{"gate_bias"};
inline const Role kGateChannelScale{"gate_channel_scale"};
inline const Role kUp{"up"};
inline const Role kActivation{"activation"};
inline const Role kActFormat{"act_format"};
inline const Role kRows{"rows"};
inline const Role kRoute{"route"};
inline const Role kTileRows{"tile_rows"};
inline const Role kTileBatch{"tile_batch"};
inline const Role kTileLimit{"tile_limit"};
inline const Role kLiveTiles{"live_tiles"};
inline const Role kLogits{"logits"};
inline const Role kIds{"ids"};
inline const Role kPackedIds{"packed_ids"};  // a flag: Choices::packed
inline const Role kWeights{"weights"};
inline const Role kMethod{"method"};

// The vectors are indexed by stored row. Gives nothing if `weights` is absent.
Projection read_projection(Call& call, const Role& weights, const Role& bias,
                           const Role& channel_scale);
// activation, alpha, beta, limit, activation_input_scale
Activation read_activation(Call& call, int64_t batches, ActivationKind if_absent);
// batch_invariant, fast_accum, config
GemmOptions read_options(const Call& call);
// method, top_k, routing_bias, groups, top_groups, routing_scale
Routing read_routing(Call& call, int64_t experts);
// shared_experts, num_experts, expert_offset, expert_map. `experts` includes the shared ones.
Placement read_placement(Call& call, int64_t experts);
int32_t read_shared_experts(const Call& call);
// ids, which must have a last dimension, and weights if there are any.
Choices read_choices(Call& call);
// One FP32, BF16 or FP16 value for each of `like`.
Vector read_slot_weights(Call& call, const Role& like);

}  // namespace narrowmm::pytorch
