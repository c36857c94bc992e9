// The layer as a chain of the backend's stages, rounding where the GPU does.
#include <bit>
#include <utility>

#include "cpu/arena.h"
#include "cpu/backend.h"
#include "cpu/gemm.h"
#include "cpu/open_activation.h"
#include "cpu/quantize.h"
#include "cpu/row_tiles.h"
#include "cpu/slots.h"
#include "cpu/spans.h"
#include "numerics/addressing.h"
#include "numerics/between_stages.h"

namespace narrowmm::cpu {
namespace {

// A GEMM's tokens rounded to its format. Global scales are kept by row, however they were found.
struct RoundedTokens {
  Matrix matrix;
  float* row_scales = nullptr;
};

struct Scratch {
  std::optional<RoundedTokens> input;
  Matrix hidden;
  std::optional<RoundedTokens> rounded_hidden;

  // Unless the rows are masked.
  Matrix logits;
  int32_t* ids = nullptr;
  float* routing_weights = nullptr;
  int32_t* cursors = nullptr;
  SortedSlots sorted;
  float* slot_weights = nullptr;
  float* row_weights = nullptr;  // scale_on_input only
  Matrix gate_sums;              // with an open activation
  Matrix up_sums;
  Matrix expert_out;
};

std::optional<RoundedTokens> take_rounded(Arena& arena, Format format, const Matrix& tokens,
                                          const Matrix& weights) {
  if (format == tokens.format) return std::nullopt;
  return RoundedTokens{
      arena.take_matrix(format, tokens.batches, tokens.rows, tokens.columns, weights.column_phase),
      arena.take<float>(tokens.batches * tokens.rows)};
}

Scratch take_scratch(Arena& arena, const MoeArgs& args) {
  const bool is_masked = args.x.batches > 1 || args.masked_rows != nullptr;
  const int64_t rows = args.x.rows * (is_masked ? 1 : args.slots_per_token());
  const int64_t channels = args.up.weights.rows;
  const Format tokens = args.act_format.value_or(args.x.format);
  const Format wide = formats::intermediate_format(tokens);
  const Format middle = args.act_format && !args.quantize_intermediate ? wide : tokens;
  Scratch scratch;
  if (args.last_stage == LastStage::kRouter) return scratch;
  scratch.input = take_rounded(arena, tokens, args.x, args.up.weights);
  scratch.hidden = arena.take_matrix(wide, args.x.batches, rows, channels);
  scratch.rounded_hidden = take_rounded(arena, middle, scratch.hidden, args.down.weights);
  if (is_masked) return scratch;

  const bool sums = args.last_stage == LastStage::kSum;
  scratch.logits = args.uses_router() ? arena.take_matrix(args.router_format(), 1, args.x.rows,
                                                          args.router.weights.rows)
                                      : args.logits;
  scratch.ids = arena.take<int32_t>(args.x.rows * args.routing.top_k);
  scratch.routing_weights = arena.take<float>(args.x.rows * args.routing.top_k);
  scratch.cursors = arena.take<int32_t>(local_batches(args.placement));
  scratch.sorted.counts = arena.take<int32_t>(local_batches(args.placement));
  scratch.sorted.slot_to_row = sums ? arena.take<int32_t>(rows) : args.slot_to_row;
  scratch.sorted.route = arena.take<int32_t>(rows);
  scratch.slot_weights = sums ? arena.take<float>(rows) : args.slot_weights;
  if (args.scale_on_input) scratch.row_weights = arena.take<float>(rows);
  if (args.opens_activation()) {
    scratch.gate_sums = arena.take_matrix(Format::kFp32, 1, rows, args.gate.weights.rows);
    scratch.up_sums = arena.take_matrix(Format::kFp32, 1, rows, channels);
  }
  const Format format =
      formats::expert_row_format(sums && args.act_format.has_value(), args.out.format);
  scratch.expert_out = !sums && format == args.out.format
                           ? args.out
                           : arena.take_matrix(format, 1, rows, args.out.columns);
  return scratch;
}

float weight_of(const Choices& choices, int64_t index) {
  if (!choices.packed) return formats::read_vector(choices.weights, 0, index, 1);
  return std::bit_cast<float>(static_cast<const uint32_t*>(choices.ids)[index] << 16);
}

void dispatch(const Context& context, const MoeArgs& args, const Scratch& scratch) {
  const int32_t top_k = args.routing.top_k;
  Choices choices = args.choices;
  if (choices.ids == nullptr) {
    cpu::route(context, args.routing, scratch.logits, scratch.ids, scratch.routing_weights);
    choices = {scratch.ids, false, {scratch.routing_weights}};
  }
  sort_with_cursors({args.x.rows, top_k, choices, args.placement, scratch.sorted}, scratch.cursors,
                    args.padding);

  for (int64_t token = 0, slot = 0; token < args.x.rows; ++token) {
    const bool padded = args.padding != nullptr && args.padding[token] != 0;
    for (int32_t choice = 0; choice < args.slots_per_token(); ++choice, ++slot) {
      float weight = padded ? 0 : 1;
      if (choice < top_k) {
        const int64_t index = token * top_k + choice;
        const int64_t id = padded ? -1 : id_of(choices, index);
        if (!padded) weight = weight_of(choices, index);
        if (args.chosen_ids != nullptr) {
          args.chosen_ids[index] = std::in_range<int32_t>(id) ? static_cast<int32_t>(id) : -1;
        }
        if (args.chosen_weights != nullptr) args.chosen_weights[index] = weight;
      }
      const float scale = choice < top_k ? args.output_scale : 1;
      scratch.slot_weights[slot] = args.scale_on_input ? scale : scale * weight;
      const int32_t row = scratch.sorted.slot_to_row[slot];
      if (args.scale_on_input && row >= 0) scratch.row_weights[row] = weight;
    }
  }
}

// Writes a row of `in` to `out` in FP16, and returns the power of two that it was divided by.
float narrow_row(const Matrix& in, const Matrix& out, int64_t batch, int64_t row,
                 formats::RowScale (*choose_scale)(uint32_t)) {
  float values[kSpanColumns];
  uint32_t extent = 0;
  for_each_span(batch, row, in.columns, [&](const Span& span) {
    read_span(in, span, values);
    for (int i = 0; i < span.columns; ++i) {
      extent = std::max(extent, formats::finite_extent(values[i]));
    }
  });
  const formats::RowScale scale = choose_scale(extent);
  for_each_span(batch, row, in.columns, [&](const Span& span) {
    read_span(in, span, values);
    for (int i = 0; i < span.columns; ++i) values[i] *= scale.encode;
    write_span(out, span, values);
  });
  return scale.decode;
}

// Rounds the live rows of gemm.x and puts the result in its place.
void round_tokens(GemmArgs& gemm, const Batches& live, const std::optional<PerBatch>& calibrated,
                  const RoundedTokens& rounded) {
  const Matrix& out = rounded.matrix;
  const formats::FormatInfo info = formats::format_info(out.format);
  parallel_for_live_rows(live, gemm.up.weights.batches, out, [&](const RowTile& tile, int64_t row) {
    float& scale = rounded.row_scales[tile.matrix_batch * out.rows + row];
    if (!info.is_quantized()) {
      scale = narrow_row(gemm.x, out, tile.matrix_batch, row, formats::RowScale::filling);
      return;
    }
    formats::GlobalScale global;
    if (info.has_global_scale) {
      global =
          calibrated
              ? formats::GlobalScale::from_decode(formats::read_per_batch(*calibrated, tile.batch))
              : measure_row(gemm.x, tile.matrix_batch, row, out.format);
    }
    scale = global.decode * formats::read_vector(gemm.token_scale, tile.matrix_batch, row, 1);
    quantize_rows(gemm.x, out, tile.matrix_batch, row, 1, global);
  });
  gemm.x = out;
  gemm.token_scale = {rounded.row_scales, Format::kFp32, out.rows};
}

}  // namespace

int64_t moe_workspace_bytes(const Context& /*context*/, const MoeArgs& args) {
  Arena arena;
  take_scratch(arena, args);
  return arena.bytes_needed();
}

void moe(const Context& context, const MoeArgs& args, Workspace workspace) {
  Arena arena(workspace);
  const Scratch scratch = take_scratch(arena, args);
  const bool is_masked = args.masked_rows != nullptr;
  if (args.last_stage == LastStage::kRouter) {
    return gemm_to_plain({.x = args.x, .up = args.router, .out = args.out});
  }
  if (args.uses_router()) gemm_to_plain({.x = args.x, .up = args.router, .out = scratch.logits});
  if (!is_masked) dispatch(context, args, scratch);
  const Batches experts = is_masked ? Batches{BatchKind::kMasked, args.masked_rows}
                                    : Batches{BatchKind::kRagged, scratch.sorted.counts};

  GemmArgs first{.x = args.x,
                 .up = args.up,
                 .gate = args.gate,
                 .batches = experts,
                 .token_scale = args.token_scale,
                 .activation = args.activation,
                 .output_scale = args.up_output_scale,
                 .out = scratch.hidden};
  first.batches.route = scratch.sorted.route;
  if (scratch.input) {
    std::optional<PerBatch> input_scale = args.input_scale;
    if (input_scale) input_scale->stride = 0;
    round_tokens(first, is_masked ? experts : Batches{}, input_scale, *scratch.input);
  }
  if (args.opens_activation()) {
    run_open_activation(args, first, scratch.row_weights, scratch.sorted, scratch.cursors,
                        scratch.gate_sums, scratch.up_sums);
  } else {
    gemm_to_plain(first, scratch.row_weights);
  }

  GemmArgs second{.x = scratch.hidden,
                  .up = args.down,
                  .batches = experts,
                  .output_scale = args.down_output_scale,
                  .out = is_masked ? args.out : scratch.expert_out};
  if (is_masked) second.output_scale.value *= args.output_scale;
  if (scratch.rounded_hidden) {
    round_tokens(second, experts, args.intermediate_scale, *scratch.rounded_hidden);
  }
  gemm_to_plain(second);

  if (is_masked) return;
  const Matrix& rows = scratch.expert_out;
  if (args.last_stage == LastStage::kSum) {
    cpu::finalize(context, {rows, args.slots_per_token(), scratch.sorted.slot_to_row,
                            Vector{scratch.slot_weights}, args.out});
  } else if (rows.format != args.out.format) {
    parallel_for(rows.rows, rows.columns, [&](int64_t slot) {
      const int32_t row = args.slot_to_row[slot];
      if (row < 0) return;
      args.slot_weights[slot] *= narrow_row(rows, args.out, 0, row, formats::RowScale::if_needed);
    });
  }
}

}  // namespace narrowmm::cpu
