#include "cpu/gemm.h"

#include "cpu/arena.h"
#include "cpu/backend.h"
#include "cpu/dot_products.h"
#include "cpu/quantize.h"
#include "cpu/simd.h"
#include "cpu/spans.h"
#include "numerics/activations/activation_list.h"

namespace narrowmm::cpu {
namespace {

TileTokens find_tokens(const GemmArgs& args, const RowTile& tile) {
  TileTokens tokens;
  tokens.batch = args.x.batches == 1 ? 0 : tile.matrix_batch;
  tokens.count = tile.rows;
  for (int i = 0; i < tile.rows; ++i) {
    int64_t row = tile.first_row + i;
    if (args.batches.route != nullptr) {
      row = args.batches.route[row];
    } else if (args.batches.shared_x) {
      row -= tile.batch_start;
    }
    tokens.rows[i] = row >= 0 && row < args.x.rows ? row : TileTokens::kZeros;
  }
  return tokens;
}

// Packing marks a row that it could not hold, or that has a NaN scale.
bool is_marked_nan(const Matrix& weights, int64_t batch, int64_t stored_row) {
  return formats::is_packed(weights.layout) &&
         formats::visit_format(weights.format, [&]<class F>(F) {
           if constexpr (F::kPackedScaleBytes != 0) {
             return *formats::PackedRow<F>(weights, batch, stored_row).exponent ==
                    formats::E8M0::kNan;
           }
           return false;
         });
}

void scale_and_add_bias(const Projection& projection, const Panel& panel,
                        std::span<const float> token_scales, TileSums& sums) {
  const float global = formats::read_global_scale(projection.weights, panel.batch);
  for (int channel = 0; channel < panel.channels; ++channel) {
    const int64_t stored =
        formats::stored_row(projection.weights.row_map, panel.first_channel + channel);
    const float scale =
        is_marked_nan(projection.weights, panel.batch, stored)
            ? formats::from_bits(formats::kNanBits)
            : global * formats::read_vector(projection.channel_scale, panel.batch, stored, 1);
    const float bias = formats::read_vector(projection.bias, panel.batch, stored, 0);
    for (size_t token = 0; token < token_scales.size(); ++token) {
      sums[token][channel] = sums[token][channel] * token_scales[token] * scale + bias;
    }
  }
}

// Leaves the result in `up`.
void activate(const GemmArgs& args, const Panel& panel, int tokens, const TileSums& gate,
              TileSums& up) {
  const formats::ActivationNumbers numbers = formats::read_activation(args.activation, panel.batch);
  const float output_scale = formats::read_per_batch(args.output_scale, panel.batch);
  formats::visit_activation(args.activation.kind, [&]<class A>(A /*trait*/) {
    vectorized([&] {
      for (int token = 0; token < tokens; ++token) {
        for (int channel = 0; channel < panel.channels; ++channel) {
          float& value = up[token][channel];
          value = A::apply(gate[token][channel], value, numbers) * output_scale;
        }
      }
    });
  });
}

// Leaves the result in sums[0]; a gate uses sums[1].
void compute(const GemmArgs& args, const float* row_weights, const RowTile& tile,
             const Panel& panel, TileSums (&sums)[2]) {
  const TileTokens tokens = find_tokens(args, tile);
  const bool gated = is_gated(args.activation.kind);
  const Matrix* const weights[] = {&args.up.weights, &args.gate.weights};
  dot_products(args.x, tokens, std::span(weights, gated ? 2 : 1), panel, sums);

  float scales[kTileRows];
  for (int i = 0; i < tile.rows; ++i) {
    scales[i] = formats::read_global_scale(args.x, tokens.batch);
    if (tokens.rows[i] != TileTokens::kZeros) {
      scales[i] *= formats::read_vector(args.token_scale, tokens.batch, tokens.rows[i], 1);
    }
    if (row_weights != nullptr) scales[i] *= row_weights[tile.first_row + i];
  }
  scale_and_add_bias(args.up, panel, std::span(scales, tile.rows), sums[0]);
  if (gated) scale_and_add_bias(args.gate, panel, std::span(scales, tile.rows), sums[1]);
  activate(args, panel, tile.rows, sums[gated ? 1 : 0], sums[0]);
}

Matrix take_unquantized_result(Arena& arena, const Matrix& out) {
  return arena.take_matrix(Format::kFp32, out.batches, out.rows, out.columns);
}

}  // namespace

void gemm_to_plain(const GemmArgs& args, const float* row_weights) {
  const Matrix& out = args.out;
  const bool is_large =
      out.batches * out.rows * out.columns >= kLeastParallelElements / (args.x.columns + 1);
  const auto run_task = [&](const RowTile& tile, int64_t part) {
    const int64_t first = part * kPanelChannels;
    const Panel panel{tile.batch, first,
                      static_cast<int>(std::min<int64_t>(kPanelChannels, out.columns - first))};
    TileSums sums[2];
    if (tile.batch == RowTile::kSpare) {
      std::memset(sums[0], 0, sizeof(TileSums));
    } else {
      compute(args, row_weights, tile, panel, sums);
    }
    for (int i = 0; i < tile.rows; ++i) {
      write_span(out, {tile.matrix_batch, tile.first_row + i, first, panel.channels}, sums[0][i]);
    }
  };
  parallel_for_tiles(args.batches, args.up.weights.batches, out,
                     divide_up(out.columns, kPanelChannels), is_large, run_task);
}

int64_t gemm_workspace_bytes(const Context& /*context*/, const GemmArgs& args) {
  Arena arena;
  if (formats::format_info(args.out.format).is_quantized()) {
    take_unquantized_result(arena, args.out);
  }
  return arena.bytes_needed();
}

void gemm(const Context& context, const GemmArgs& args, Workspace workspace) {
  const formats::FormatInfo info = formats::format_info(args.out.format);
  if (!info.is_quantized()) return gemm_to_plain(args);

  Arena arena(workspace);
  GemmArgs unquantized = args;
  const Matrix& result = unquantized.out = take_unquantized_result(arena, args.out);
  if (info.group_rows > 1) {
    // A block spans rows of any batch or none, so every row is written; dead ones as zeros.
    std::memset(result.data, 0, result.batches * result.batch_stride_bytes);
    gemm_to_plain(unquantized);
    return cpu::quantize(context, result, args.out, {.measure_global_scale = false});
  }
  gemm_to_plain(unquantized);
  clear_scale_padding(args.out);
  parallel_for_live_rows(
      args.batches, args.up.weights.batches, result, [&](const RowTile& tile, int64_t row) {
        const float global =
            tile.batch == RowTile::kSpare ? 1 : formats::read_global_scale(args.out, tile.batch);
        quantize_rows(result, args.out, tile.matrix_batch, row, 1,
                      formats::GlobalScale::from_decode(global));
      });
}

}  // namespace narrowmm::cpu
