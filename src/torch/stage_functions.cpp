// Quantising, converting, routing, sorting and finalising.
#include "narrowmm/quantize.h"
#include "ops/views.h"
#include "torch/arguments.h"

namespace narrowmm::pytorch {
namespace {

const Role kEncodes{"encodes"};
const Role kOutGlobalScale{"out_global_scale"};
const Role kLocalExperts{"local_experts"};
const Role kSlotToRow{"slot_to_row"};
const Role kRowToSlot{"row_to_slot"};
const Role kCounts{"counts"};
const Role kPaddedRows{"padded_rows"};

// A global scale within "out" is measured; one in "out_global_scale" is read.
void run_quantize(Call& call) {
  const Matrix in = call.matrix(kX, Leading::kBatches);
  const Matrix out = call.out(Leading::kBatches, in.columns);
  const bool measures = out.global_scale != nullptr && !call.has(kOutGlobalScale);
  quantize(call.context(), in, out, {measures, call.flag(kEncodes)});
}

void run_dequantize(Call& call) {
  const Matrix in = call.matrix(kX, Leading::kBatches, true);
  dequantize(call.context(), in, call.out(Leading::kBatches, in.columns));
}

void run_convert(Call& call) {
  convert(call.context(), call.matrix(kX, Leading::kBatches, true),
          call.matrix(kOut, Leading::kBatches, true));
}

std::string ask_prepare_convert(Call& call) {
  prepare_convert(call.context(), call.matrix(kX, Leading::kBatches, true),
                  call.matrix(kOut, Leading::kBatches, true));
  return "null";
}

std::string ask_packed_view(Call& call) {
  const Matrix weights = call.matrix(kX, Leading::kBatches, true);
  const Matrix view = packed_view(call.context(), weights, format_named(call.text(kActFormat)));
  // matrix() may have copied irregular data, which then is not in place.
  const bool in_place = view.layout == weights.layout && weights.data == call.tensor(kX).data &&
                        view.row_stride_bytes == weights.row_stride_bytes &&
                        view.batch_stride_bytes == weights.batch_stride_bytes &&
                        reinterpret_cast<uintptr_t>(weights.data) % 16 == 0;
  return fmt::format(
      R"({{"in_place": {}, "layout": "{}", "row_stride_bytes": {}, "batch_stride_bytes": {}}})",
      in_place, ops::name_of(view.layout), view.row_stride_bytes, view.batch_stride_bytes);
}

void run_route(Call& call) {
  const Matrix logits = call.matrix(kLogits, Leading::kRows);
  const Routing routing = read_routing(call, logits.columns);
  int32_t* ids = call.integers(kIds, logits.rows * routing.top_k);
  const Vector weights = read_slot_weights(call, kIds);
  if (weights.format != Format::kFp32) refuse(call.function, "weights must be torch.float32");
  route(call.context(), routing, logits, ids, static_cast<float*>(const_cast<void*>(weights.data)));
}

void run_sort(Call& call) {
  SortArgs args;
  args.choices = read_choices(call);
  args.top_k = static_cast<int32_t>(call.tensor(kIds).sizes.back());
  args.tokens = call.tensor(kIds).numel() / args.top_k;
  const int64_t shared = read_shared_experts(call);
  const int64_t experts = call.count(kLocalExperts, 0) + shared;
  args.placement = read_placement(call, experts);

  const int64_t slots = args.tokens * (args.top_k + shared);
  const int32_t tile_rows = call.count(kTileRows, 1);
  const int64_t tiles = max_tiles(slots, experts, tile_rows);
  args.out = {
      .tile_rows = tile_rows,
      .counts = call.integers(kCounts, experts),
      .slot_to_row = call.integers(kSlotToRow, slots),
      .row_to_slot = call.integers(kRowToSlot, tiles * tile_rows),
      .route = call.integers(kRoute, tiles * tile_rows),
      .tile_batch = call.integers(kTileBatch, tiles),
      .tile_limit = call.integers(kTileLimit, tiles),
      .live_tiles = call.integers(kLiveTiles, 1),
      .padded_rows = call.integers(kPaddedRows, 1),
  };
  call.with_workspace([&] { return sort_workspace_bytes(call.context(), args); },
                      [&](Workspace workspace) { sort_slots(call.context(), args, workspace); });
}

void run_finalize(Call& call) {
  FinalizeArgs args;
  args.rows = call.matrix(kX, Leading::kRows);
  args.out = call.matrix(kOut, Leading::kRows);
  const Tensor& slots = call.tensor(kSlotToRow);
  if (slots.dims() == 0 || slots.sizes.back() > INT32_MAX ||
      slots.numel() != args.out.rows * slots.sizes.back()) {
    refuse(call.function, "slot_to_row has shape {}, expected [{}, slots per token]", slots.shape(),
           args.out.rows);
  }
  args.slots_per_token = static_cast<int32_t>(slots.sizes.back());
  args.slot_to_row = call.integers(kSlotToRow, slots.numel());
  args.weights = read_slot_weights(call, kSlotToRow);
  finalize(call.context(), args);
}

const Function kFunctions[] = {
    {"quantize", "quantize", run_quantize}, {"dequantize", "dequantize", run_dequantize},
    {"convert", "convert", run_convert},    {"packed_view", "pack", ask_packed_view},
    {"route", "route", run_route},          {"sort", "sort", run_sort},
    {"finalize", "finalize", run_finalize}, {"prepare_convert", "convert", ask_prepare_convert},
};

}  // namespace
}  // namespace narrowmm::pytorch
