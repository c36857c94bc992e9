#include "narrowmm/routing.h"

#include <algorithm>
#include <cmath>
#include <string_view>

#include "core/limits.h"
#include "cpu/backend.h"
#include "cuda/plan/backend.h"
#include "numerics/routing/methods.h"
#include "ops/checks.h"
#include "ops/options.h"

namespace narrowmm {

RoutingMethod routing_method(const char* name) {
  std::string names;
  for (int index = 0; index < formats::kMethodCount; ++index) {
    const std::string_view known = formats::kMethods[index].name;
    if (known == name) return static_cast<RoutingMethod>(index);
    names += fmt::format("{}{}", index == 0 ? "" : ", ", known);
  }
  refuse("routing_method", "name is '{}', expected one of {}", name, names);
}

namespace ops {

void check_routing(const char* function, const Routing& routing, const Matrix& logits) {
  check_float_view({function, "logits"}, logits);
  check_shape({function, "logits"}, logits, 1, logits.rows, logits.columns, "a single matrix");
  const int64_t experts = logits.columns;
  check_range({function, "the routing method"}, static_cast<int>(routing.method), 0,
              formats::kMethodCount - 1);
  const formats::MethodInfo method = formats::method_info(routing.method);
  check_range({function, "the number of experts in logits"}, experts, 1, kMaxExperts);
  const int64_t most = method.one_expert ? 1 : std::min<int64_t>(experts, kMaxTopK);
  check_range({function, "top_k"}, routing.top_k, 1, most);
  check_range({function, "tokens * top_k"}, logits.rows * routing.top_k, 0, kMaxRows);
  check_vector({function, "the routing bias"}, routing.bias);

  if (!method.takes_bias() && routing.bias.data != nullptr) {
    refuse(function, "the routing bias has no effect on the method {}", method.name);
  }
  if (!std::isfinite(routing.scale)) {
    refuse(function, "the routing scale is {}, expected a finite number", routing.scale);
  }
  check_range({function, "groups"}, routing.groups, 1, method.takes_groups() ? experts : 1);
  check_range({function, "top_groups"}, routing.top_groups, 1, routing.groups);
  if (routing.groups == 1) return;
  const int64_t group_experts = experts / routing.groups;
  if (experts % routing.groups != 0 || group_experts < 2) {
    refuse(function, "groups is {}, expected to divide the {} experts into runs of two or more",
           routing.groups, experts);
  }
  if (routing.top_k > routing.top_groups * group_experts) {
    refuse(function, "top_k is {}, expected at most the {} experts in top_groups={} groups",
           routing.top_k, routing.top_groups * group_experts, routing.top_groups);
  }
}

void check_choices(const char* function, const Choices& choices) {
  check_vector({function, "weights"}, choices.weights);
  if (choices.packed && (choices.wide_ids || choices.weights.data != nullptr)) {
    refuse(function, "ids are packed with their weights, expected int32 and no other weights");
  }
}

void check_placement(const char* function, const Placement& placement, int64_t tokens,
                     int32_t top_k) {
  check_range({function, "top_k"}, top_k, 1, kMaxTopK);
  check_range({function, "shared_experts"}, placement.shared_experts, 0, kMaxSharedExperts);
  check_range({function, "the number of local experts, without shared_experts"},
              placement.local_experts, 1, kMaxExperts - placement.shared_experts);
  check_range({function, "num_experts"}, placement.num_experts, 1, kMaxExperts);
  check_range({function, "the token count"}, tokens, 0,
              kMaxRows / (top_k + placement.shared_experts));
  if (placement.expert_map != nullptr) {
    if (placement.expert_offset != 0) {
      refuse(function, "expert_offset has no effect with expert_map; leave it at 0");
    }
  } else if (placement.expert_offset < 0 ||
             placement.expert_offset > placement.num_experts - placement.local_experts) {
    refuse(function,
           "expert_offset is {} and there are {} local experts, expected them within num_experts, "
           "{}",
           placement.expert_offset, placement.local_experts, placement.num_experts);
  }
}

}  // namespace ops

using namespace ops;

namespace {

constexpr const char* kSort = "sort";

// Returns the rows that the sorted slots may span.
int64_t check_sort(const Context& context, const SortArgs& args) {
  check_context(kSort, context);
  const Placement& placement = args.placement;
  check_choices(kSort, args.choices);
  check_placement(kSort, placement, args.tokens, args.top_k);
  const int64_t rows =
      args.out.tile_rows * max_tiles(args.tokens * (args.top_k + placement.shared_experts),
                                     placement.local_experts + placement.shared_experts,
                                     args.out.tile_rows);
  check_range({kSort, "the number of padded rows"}, rows, 0, kMaxRows);
  return rows;
}

}  // namespace

void route(const Context& context, const Routing& routing, const Matrix& logits, int32_t* ids,
           float* weights) {
  constexpr const char* kFunction = "route";
  check_runnable(kFunction, context);
  check_routing(kFunction, routing, logits);
  if (logits.rows == 0) return;
  check_pointer({kFunction, "ids"}, ids, 4);
  check_pointer({kFunction, "weights"}, weights, 4);
  check_memory(kFunction, table_of(RouteArgs{routing, logits, ids, weights}));
  (context.backend == Backend::kCpu ? cpu::route : cuda::route)(context, routing, logits, ids,
                                                                weights);
}

int64_t max_tiles(int64_t slots, int64_t batches, int32_t tile_rows) {
  check_range({kSort, "slots"}, slots, 0, kMaxRows);
  check_range({kSort, "batches"}, batches, 0, kMaxRows);
  check_range({kSort, "tile_rows"}, tile_rows, 1, kMaxTileRows);
  const int64_t filled = std::min(batches, slots);
  return filled + (slots - filled) / tile_rows;
}

int64_t sort_workspace_bytes(const Context& context, const SortArgs& args) {
  check_sort(context, args);
  return context.backend == Backend::kCpu ? cpu::sort_workspace_bytes(context, args)
                                          : cuda::sort_workspace_bytes(context, args);
}

// With no tokens there are still counts to write, so the backends see that case too.
void sort_slots(const Context& context, const SortArgs& args, Workspace workspace) {
  check_runnable(kSort, context);
  const SortedSlots& out = args.out;
  if (check_sort(context, args) != 0) {
    check_pointer({kSort, "ids"}, args.choices.ids, args.choices.wide_ids ? 8 : 4);
    check_pointer({kSort, "slot_to_row"}, out.slot_to_row, 4);
    check_pointer({kSort, "row_to_slot"}, out.row_to_slot, 4);
    check_pointer({kSort, "route"}, out.route, 4);
    check_pointer({kSort, "tile_batch"}, out.tile_batch, 4);
    check_pointer({kSort, "tile_limit"}, out.tile_limit, 4);
  }
  check_pointer({kSort, "counts"}, out.counts, 4);
  check_pointer({kSort, "live_tiles"}, out.live_tiles, 4);
  check_pointer({kSort, "padded_rows"}, out.padded_rows, 4);
  check_memory(kSort, table_of(args), workspace);
  check_workspace_size(kSort, workspace, sort_workspace_bytes(context, args));
  (context.backend == Backend::kCpu ? cpu::sort_slots : cuda::sort_slots)(context, args, workspace);
}

void finalize(const Context& context, const FinalizeArgs& args) {
  constexpr const char* kFunction = "finalize";
  check_runnable(kFunction, context);
  check_float_view({kFunction, "rows"}, args.rows);
  check_float_view({kFunction, "out"}, args.out);
  check_vector({kFunction, "weights"}, args.weights);
  check_range({kFunction, "the slots per token"}, args.slots_per_token, 1,
              kMaxTopK + kMaxSharedExperts);
  check_range({kFunction, "the number of slots"}, args.out.rows * args.slots_per_token, 0,
              kMaxRows);
  if (args.rows.batches != 1 || args.out.batches != 1 || args.out.columns > args.rows.columns) {
    refuse(kFunction, "out has shape {} and rows {}, expected single matrices, and out no wider",
           shape_of(args.out), shape_of(args.rows));
  }
  if (is_empty(args.out)) return;
  check_pointer({kFunction, "slot_to_row"}, args.slot_to_row, 4);
  check_memory(kFunction, table_of(args));
  (context.backend == Backend::kCpu ? cpu::finalize : cuda::finalize)(context, args);
}

}  // namespace narrowmm
