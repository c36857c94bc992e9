// From slots to rows sorted by expert, and back.
#include "cpu/slots.h"

#include "cpu/arena.h"
#include "cpu/backend.h"
#include "cpu/spans.h"
#include "numerics/addressing.h"

namespace narrowmm::cpu {
namespace {

constexpr int32_t kNone = -1;

int32_t local_expert(const SortArgs& args, int64_t token, int32_t choice) {
  const Placement& placement = args.placement;
  if (choice >= args.top_k) return placement.local_experts + choice - args.top_k;
  const int64_t id = id_of(args.choices, token * args.top_k + choice);
  if (id < 0) return kNone;
  int64_t local = id - placement.expert_offset;
  if (placement.expert_map != nullptr) {
    local = id < placement.num_experts ? placement.expert_map[id] : kNone;
  }
  return local >= 0 && local < placement.local_experts ? static_cast<int32_t>(local) : kNone;
}

void put(int32_t* output, int64_t index, int64_t value) {
  if (output != nullptr) output[index] = static_cast<int32_t>(value);
}

// Turns each expert's count into its first row, and writes the tables that follow from the counts.
void place_experts(const SortArgs& args, int64_t slots, int32_t* cursors) {
  const SortedSlots& out = args.out;
  const int32_t batches = local_batches(args.placement);
  int64_t tile = 0;
  for (int32_t batch = 0; batch < batches; ++batch) {
    put(out.counts, batch, cursors[batch]);
    const int64_t first = tile * out.tile_rows;
    const int64_t end = first + cursors[batch];
    cursors[batch] = static_cast<int32_t>(first);
    for (; tile * out.tile_rows < end; ++tile) {
      put(out.tile_batch, tile, batch);
      put(out.tile_limit, tile, std::min((tile + 1) * out.tile_rows, end));
    }
  }
  put(out.live_tiles, 0, tile);
  put(out.padded_rows, 0, tile * out.tile_rows);

  const int64_t busy = std::min<int64_t>(batches, slots);
  const int64_t capacity = busy + (slots - busy) / out.tile_rows;
  for (; tile < capacity; ++tile) {
    put(out.tile_batch, tile, 0);
    put(out.tile_limit, tile, 0);
  }
  for (int64_t row = 0; row < capacity * out.tile_rows; ++row) {
    put(out.row_to_slot, row, kNone);
    put(out.route, row, kNone);
  }
}

}  // namespace

int64_t id_of(const Choices& choices, int64_t index) {
  if (choices.wide_ids) return static_cast<const int64_t*>(choices.ids)[index];
  return static_cast<const int32_t*>(choices.ids)[index] >> (choices.packed ? 16 : 0);
}

void sort_with_cursors(const SortArgs& args, int32_t* cursors, const uint8_t* padding) {
  const int32_t per_token = args.top_k + args.placement.shared_experts;
  const auto for_each_slot = [&](const auto& body) {
    for (int64_t token = 0; token < args.tokens; ++token) {
      const bool padded = padding != nullptr && padding[token] != 0;
      for (int32_t choice = 0; choice < per_token; ++choice) {
        body(token, token * per_token + choice, padded ? kNone : local_expert(args, token, choice));
      }
    }
  };
  std::fill_n(cursors, local_batches(args.placement), 0);
  for_each_slot([&](int64_t /*token*/, int64_t /*slot*/, int32_t expert) {
    if (expert != kNone) ++cursors[expert];
  });
  place_experts(args, args.tokens * per_token, cursors);
  for_each_slot([&](int64_t token, int64_t slot, int32_t expert) {
    const int32_t row = expert == kNone ? kNone : cursors[expert]++;
    put(args.out.slot_to_row, slot, row);
    if (row == kNone) return;
    put(args.out.row_to_slot, row, slot);
    put(args.out.route, row, token);
  });
}

int64_t sort_workspace_bytes(const Context& /*context*/, const SortArgs& args) {
  Arena arena;
  arena.take<int32_t>(local_batches(args.placement));
  return arena.bytes_needed();
}

void sort_slots(const Context& /*context*/, const SortArgs& args, Workspace workspace) {
  sort_with_cursors(args, Arena(workspace).take<int32_t>(local_batches(args.placement)));
}

void finalize(const Context& /*context*/, const FinalizeArgs& args) {
  parallel_for(args.out.rows, args.out.columns * args.slots_per_token, [&](int64_t token) {
    for_each_span(0, token, args.out.columns, [&](const Span& span) {
      float sums[kSpanColumns] = {};
      float values[kSpanColumns];
      for (int64_t choice = 0; choice < args.slots_per_token; ++choice) {
        const int64_t slot = token * args.slots_per_token + choice;
        const int64_t row = args.slot_to_row[slot];
        if (row < 0 || row >= args.rows.rows) continue;
        read_span(args.rows, {0, row, span.first_column, span.columns}, values);
        const float weight = formats::read_vector(args.weights, 0, slot, 1);
        for (int i = 0; i < span.columns; ++i) sums[i] += weight * values[i];
      }
      write_span(args.out, span, sums);
    });
  });
}

}  // namespace narrowmm::cpu
