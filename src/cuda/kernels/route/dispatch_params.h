// The arguments of the kernels that route and sort a layer's slots. Shared by host and device.
#pragma once

#include "cuda/kernels/common/operands.h"
#include "cuda/kernels/quantize/rows_params.h"
#include "numerics/routing/methods.h"

namespace narrowmm::stages {

inline constexpr int kDispatchThreads = 512;

// Where each token's experts come from: logits, or else choices.
struct SlotSource {
  int32_t tokens = 0;  // all slots number below 2^31
  Routing routing;
  formats::RoutingRule rule;
  const void* logits = nullptr;
  int64_t logit_stride_bytes = 0;
  Format logit_format = Format::kFp32;
  int32_t group_size = 0;   // experts
  int32_t group_lanes = 0;  // that hold one group; 0 if there are more groups than lanes
  int32_t lane_experts = 0;
  Choices choices;
  Placement placement;
  const uint8_t* padding = nullptr;  // these three as in MoeArgs
  int32_t* chosen_ids = nullptr;
  float* chosen_weights = nullptr;

  constexpr int slots_per_token() const { return routing.top_k + placement.shared_experts; }
  constexpr unsigned token_of(unsigned slot) const { return slot / slots_per_token(); }
  constexpr int batches() const { return placement.local_experts + placement.shared_experts; }
};

struct RouteParams {
  SlotSource source;
  int32_t* ids;
  float* weights;
};

// Slots sorted by local expert, without padding.
struct SortedRows {
  int32_t* slot_to_row = nullptr;
  float* slot_weights = nullptr;
  int32_t* row_to_token = nullptr;
  int32_t* row_batch = nullptr;
  float* row_weights = nullptr;  // if not null, takes the weights and leaves ones in slot_weights
  int32_t* total = nullptr;
  TileTable tiles;
  int32_t token_tile = 0;
  float output_scale = 1;  // multiplies slot_weights, for the experts below routed_experts
  int32_t routed_experts = 0;
  Vector token_scale;                // multiplies row_weights
  RowTarget* row_targets = nullptr;  // if not null, each row's token and its slot's weight
};

struct Slot {
  int32_t expert;  // local, or -1
  float weight;
};

// The first GEMM's weights, expert after expert, in pieces. See first_experts.cuh.
struct FirstExperts {
  static constexpr int kPieceBytes = 4096;

  const void* up = nullptr;
  const void* gate = nullptr;
  int64_t batch_stride_bytes = 0;
  uint32_t matrices = 1;
  uint32_t matrix_pieces = 1;
  uint32_t pieces = 0;       // to fetch from the start
  uint32_t slot_pieces = 0;  // and for each slot that a block routes
};

// The first `routing_blocks` blocks form a cluster. The others quantise the tokens and prefetch.
struct FewTokensParams {
  SlotSource source;
  SortedRows out;
  int32_t routing_blocks = 1;
  int32_t block_tokens = 0;
  QuantizeParams tokens;
  int32_t quantizing_blocks = 0;  // that have tokens to quantise
  FirstExperts first_experts;
};

// Many tokens are cut into shares, one for each block of both launches.
struct Shares {
  int32_t count = 0;
  int32_t tokens = 0;          // per share
  uint32_t* counts = nullptr;  // [shares, words]: slots per local expert
  int32_t words = 0;           // a multiple of 4
  int32_t paired = 0;  // 1 if two experts share a word, which needs every sum to fit 16 bits
  int32_t slices = 1;  // threads that split the shares between them when they sum a column

  constexpr int word_of(int expert) const { return expert >> paired; }
  constexpr int shift_of(int expert) const { return (expert & paired) * 16; }
  constexpr int count_in(const uint32_t* row, int expert) const {
    return static_cast<int>((row[word_of(expert)] >> shift_of(expert)) & (~0u >> 16 * paired));
  }
};

// Between the two launches, slot_to_row holds each slot's local expert.
struct ManyTokensParams {
  SlotSource source;
  Shares shares;
  SortedRows out;
  SortedSlots padded;     // sort_slots() only
  QuantizeParams tokens;  // for the second launch's blocks after the shares
  bool in_order = false;  // an expert's rows are in the order of their slots
  FirstExperts first_experts;
  bool releases_late = false;  // the next kernel reads which slots are local
};

}  // namespace narrowmm::stages
