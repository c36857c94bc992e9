// Choosing each token's experts, and sorting the choices by expert.
// A slot is one choice: slot = token * (top_k + shared_experts) + j.
#pragma once

#include "narrowmm/context.h"
#include "narrowmm/matrix.h"

namespace narrowmm {

// routing_method() gives these and the others.
enum class RoutingMethod : int32_t {
  kSoftmax,
  kRenormalize,
  kDeepSeekV3,
  kLlama4,
  kRenormalizeNaive,
  kTopK,
  kSigmoidRenormalize,
  kMiniMax2,
  kSigmoid,
  kTopKSigmoid,
};

// The method with a name of the manual's, such as "softmax". Throws std::invalid_argument for
// others.
RoutingMethod routing_method(const char* name);

// Ties go to the lower index. NaN ranks below every number, so ids stay distinct and in range.
struct Routing {
  RoutingMethod method = RoutingMethod::kRenormalize;
  int32_t top_k = 1;
  Vector bias;  // steers selection only
  int32_t groups = 1;
  int32_t top_groups = 1;
  float scale = 1;  // multiplies the weights
};

// Choices made elsewhere, contiguous [tokens, top_k] and used as given.
struct Choices {
  const void* ids = nullptr;  // int32, or int64 if wide_ids
  bool wide_ids = false;
  Vector weights;
  bool packed = false;  // each int32 of `ids` is (id << 16) | BF16 weight bits; no `weights`
};

// Which experts live here. Other ids, negative ones among them, contribute nothing.
struct Placement {
  int32_t num_experts = 0;    // over all ranks
  int32_t local_experts = 0;  // routed experts held here
  int32_t expert_offset = 0;
  const int32_t* expert_map = nullptr;  // [num_experts] id -> local index; replaces the offset
  // Further local experts, after the routed ones, that take every token with weight 1.
  int32_t shared_experts = 0;
};

// `logits` is [tokens, experts] in FP32, BF16 or FP16. Writes [tokens, top_k], best first.
void route(const Context& context, const Routing& routing, const Matrix& logits, int32_t* ids,
           float* weights);

// Slots sorted by local expert, then by slot; each expert's rows start at a multiple of tile_rows.
// With R slots and B local experts, max_tiles = f + (R - f) / tile_rows, where f = min(B, R).
struct SortedSlots {
  int32_t tile_rows = 1;
  int32_t* counts = nullptr;       // [B]
  int32_t* slot_to_row = nullptr;  // [R]; -1 if not local
  int32_t* row_to_slot = nullptr;  // [max_tiles * tile_rows]; -1 in padding
  int32_t* route = nullptr;        // the same, row -> token
  int32_t* tile_batch = nullptr;   // [max_tiles]
  int32_t* tile_limit = nullptr;   // [max_tiles]
  int32_t* live_tiles = nullptr;   // [1]
  int32_t* padded_rows = nullptr;  // [1]
};

struct SortArgs {
  int64_t tokens = 0;
  int32_t top_k = 1;
  Choices choices;  // the weights are not read
  Placement placement;
  SortedSlots out;
};

int64_t max_tiles(int64_t slots, int64_t batches, int32_t tile_rows);
int64_t sort_workspace_bytes(const Context& context, const SortArgs& args);
void sort_slots(const Context& context, const SortArgs& args, Workspace workspace = {});

// out[token] = sum over its slots, in order and in FP32, of weight * rows[slot_to_row[slot]].
struct FinalizeArgs {
  Matrix rows;  // FP32, BF16 or FP16; at least as wide as out
  int32_t slots_per_token = 1;
  const int32_t* slot_to_row = nullptr;  // an index outside `rows` is skipped
  Vector weights;                        // per slot; absent means 1
  Matrix out;                            // FP32, BF16 or FP16
};

void finalize(const Context& context, const FinalizeArgs& args);

}  // namespace narrowmm
