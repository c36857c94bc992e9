// The layer as a chain of the backend's stages, rounding where the GPU does.
#include <bit>

#include "cpu/arena.h"
#include "cpu/backend.h"
#include "cpu/gemm.h"
#include "cpu/quantize.h"
#include "cpu/row_tiles.h"
#include "cpu/slots.h"
#include "numerics/addressing.h"

namespace narrowmm::cpu {
namespace {

// A GEMM's tokens rounded to act_format. Global scales are kept by row, however they were found.
struct RoundedTokens {
  Matrix matrix;
  float* row_scales = nullptr;
};

struct Scratch {
  std::optional<RoundedTokens> input;
  Matrix hidden;
  std::optional<RoundedTokens> rounded_hidden;

  // Unless the rows are masked.
  int32_t* ids = nullptr;
  float* routing_weights = nullptr;
  int32_t* cursors = nullptr;
  SortedSlots sorted;
  float* weights = nullptr;  // by row if they scale the input, else by slot
  Matrix expert_out;
};

int32_t slots_per_token(const MoeArgs& args) {
  return args.routing.top_k + args.placement.shared_experts;
}

std::optional<RoundedTokens> take_rounded(Arena& arena, const MoeArgs& args, const Matrix& tokens,
                                          const Matrix& weights) {
  if (!args.act_format || *args.act_format == tokens.format) return std::nullopt;
  return RoundedTokens{arena.take_matrix(*args.act_format, tokens.batches, tokens.rows,
                                         tokens.columns, weights.column_phase),
                       arena.take<float>(tokens.batches * tokens.rows)};
}

Scratch take_scratch(Arena& arena, const MoeArgs& args) {
  const bool is_masked = args.x.batches > 1 || args.masked_rows != nullptr;
  const int64_t rows = args.x.rows * (is_masked ? 1 : slots_per_token(args));
  const Format hidden_format = args.x.format == Format::kFp16 ? Format::kFp16 : Format::kBf16;
  Scratch scratch;
  scratch.input = take_rounded(arena, args, args.x, args.up.weights);
  scratch.hidden = arena.take_matrix(hidden_format, args.x.batches, rows, args.up.weights.rows);
  scratch.rounded_hidden = take_rounded(arena, args, scratch.hidden, args.down.weights);
  if (is_masked) return scratch;

  scratch.ids = arena.take<int32_t>(args.x.rows * args.routing.top_k);
  scratch.routing_weights = arena.take<float>(args.x.rows * args.routing.top_k);
  scratch.cursors = arena.take<int32_t>(local_batches(args.placement));
  scratch.sorted.counts = arena.take<int32_t>(local_batches(args.placement));
  scratch.sorted.slot_to_row = arena.take<int32_t>(rows);
  scratch.sorted.route = arena.take<int32_t>(rows);
  scratch.weights = arena.take<float>(rows);
  scratch.expert_out = arena.take_matrix(args.out.format, 1, rows, args.out.columns);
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
    cpu::route(context, args.routing, args.logits, scratch.ids, scratch.routing_weights);
    choices = {scratch.ids, false, {scratch.routing_weights}};
  }
  sort_with_cursors({args.x.rows, top_k, choices, args.placement, scratch.sorted}, scratch.cursors);

  for (int64_t token = 0, slot = 0; token < args.x.rows; ++token) {
    for (int32_t choice = 0; choice < slots_per_token(args); ++choice, ++slot) {
      const int32_t row = scratch.sorted.slot_to_row[slot];
      if (row < 0) continue;
      scratch.weights[args.scale_on_input ? row : slot] =
          choice < top_k ? weight_of(choices, token * top_k + choice) : 1;
    }
  }
}

// Rounds the live rows of gemm.x and puts the result in its place.
void round_tokens(GemmArgs& gemm, const Batches& live, const std::optional<PerBatch>& calibrated,
                  const RoundedTokens& rounded) {
  const Matrix& out = rounded.matrix;
  const bool has_global_scale = formats::format_info(out.format).has_global_scale;
  parallel_for_live_rows(live, gemm.up.weights.batches, out, [&](const RowTile& tile, int64_t row) {
    formats::GlobalScale global;
    if (has_global_scale) {
      global =
          calibrated
              ? formats::GlobalScale::from_decode(formats::read_per_batch(*calibrated, tile.batch))
              : measure_row(gemm.x, tile.matrix_batch, row, out.format);
    }
    rounded.row_scales[tile.matrix_batch * out.rows + row] = global.decode;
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
  if (!is_masked) dispatch(context, args, scratch);
  const Batches experts = is_masked ? Batches{BatchKind::kMasked, args.masked_rows}
                                    : Batches{BatchKind::kRagged, scratch.sorted.counts};

  GemmArgs first{.x = args.x,
                 .up = args.up,
                 .gate = args.gate,
                 .batches = experts,
                 .activation = args.activation,
                 .output_scale = args.up_output_scale,
                 .out = scratch.hidden};
  first.batches.route = scratch.sorted.route;
  if (scratch.input) {
    std::optional<PerBatch> input_scale = args.input_scale;
    if (input_scale) input_scale->stride = 0;
    round_tokens(first, is_masked ? experts : Batches{}, input_scale, *scratch.input);
  }
  gemm_to_plain(first, args.scale_on_input ? scratch.weights : nullptr);

  GemmArgs second{.x = scratch.hidden,
                  .up = args.down,
                  .batches = experts,
                  .output_scale = args.down_output_scale,
                  .out = is_masked ? args.out : scratch.expert_out};
  if (scratch.rounded_hidden) {
    round_tokens(second, experts, args.intermediate_scale, *scratch.rounded_hidden);
  }
  gemm_to_plain(second);

  if (is_masked) return;
  cpu::finalize(context, {scratch.expert_out, slots_per_token(args), scratch.sorted.slot_to_row,
                          Vector{args.scale_on_input ? nullptr : scratch.weights}, args.out});
}

}  // namespace narrowmm::cpu
