// Plans the kernels around a GEMM. Each function appends launches and takes scratch that depends
// only on shapes, never on the token tile, and never shrinks as rows grow.
#pragma once

#include <optional>

#include "cuda/kernels/common/operands.h"
#include "cuda/runtime/plan.h"
#include "narrowmm/moe.h"
#include "narrowmm/quantize.h"
#include "numerics/formats/format_list.h"

namespace narrowmm::cuda {

// The GEMM kernel steps over rows of tokens, weights and its output with 32-bit strides.
inline constexpr int64_t kMostRowStrideBytes = UINT32_MAX;

inline constexpr int kSmallestTokenTile = 8;

// Which rows of a matrix hold data. The others are neither read nor written. Default: all.
struct LiveRows {
  const int32_t* total = nullptr;      // one matrix: its first *total rows
  const int32_t* per_batch = nullptr;  // masked; clamped to the matrix
  const int32_t* row_batch = nullptr;  // one matrix: each row's index into per-batch scales
};

// How tokens become a GEMM's operand.
struct TokenRecipe {
  // Round 16-bit or FP32 tokens to this format first. Ignored for tokens that are already
  // quantised.
  std::optional<Format> format;
  std::optional<PerBatch> global_scale;  // kFp8 and kNvfp4; none measures one per row
  // The MMA's type. Quantised tokens are widened exactly to kBf16, with their E8M0, E4M3 or BF16
  // block scales multiplied in; FP32 and global scales stay apart. FP32 tokens are narrowed to
  // kFp16 with a scale per row.
  Format element = Format::kBf16;
  int32_t column_phase = 0;  // the weights': scale blocks that we measure line up with theirs
  LiveRows live;

  // Whether the tensor cores take the codes as they are, in 8 bits.
  bool is_narrow() const { return formats::format_info(element).bits == 8; }
};

// The scale kind that plan_tokens() gives tokens in this format.
TokenScales token_scales_of(Format format, bool scale_per_row);

// An uninitialised row-major matrix in scratch, with aligned rows and no scales.
Matrix plan_matrix(Plan& plan, Format format, int64_t batches, int64_t rows, int64_t columns);

// Launches nothing if `x` can be read in place.
TokenOperand plan_tokens(Plan& plan, const Matrix& x, const TokenRecipe& recipe);

// A layer's slots grouped by local expert, without padding.
struct Dispatch {
  TokenOperand tokens;  // args.x, in token order
  TileTable tiles;
  const int32_t* row_to_token = nullptr;
  const int32_t* slot_to_row = nullptr;    // -1 if not local
  float* slot_weights = nullptr;           // with output_scale
  const float* row_weights = nullptr;      // scale_on_input only; with token_scale
  LiveRows live;                           // total and row_batch
  const RowTarget* row_targets = nullptr;  // fast_sum only
};

// Routes by `logits`, or reads the choices if they have no columns. Sorts and prepares args.x, in
// as few launches as it can: one for few tokens.
Dispatch plan_dispatch(Plan& plan, const MoeArgs& args, const Matrix& logits,
                       const TokenRecipe& recipe, int token_tile);

// Rounds each slot's FP32 row to FP16. A row that would not fit is scaled, and its weight with it.
void plan_narrow_slots(Plan& plan, const Matrix& rows, const Dispatch& dispatch, const Matrix& out);

// A caller's masked, ragged or tiled batches, checked on the device against `out`'s rows.
struct BatchSchedule {
  TileTable tiles;
  const int32_t* route = nullptr;  // Batches::route, or one made for shared_x
};

// Also zeroes the spare rows of `out`, if asked. `out` is FP32, BF16, FP16 or kFp8.
BatchSchedule plan_batches(Plan& plan, const Batches& batches, int64_t batch_count,
                           const Matrix& out, int token_tile);

// If the rows are the plan's scratch, which the sum may spoil, about `scratch_rows` are in use.
void plan_finalize(Plan& plan, const FinalizeArgs& args, double scratch_rows = 0);

void plan_quantize(Plan& plan, const Matrix& in, const Matrix& out, const QuantizeOptions& options);
// Quantises a GEMM's FP32 result. Only the rows in `tiles` (all, if it has no entries) are touched;
// out.global_scale is indexed by their batch.
void plan_quantize_output(Plan& plan, const Matrix& in, const Matrix& out, const TileTable& tiles,
                          int token_tile);
void plan_convert(Plan& plan, const Matrix& in, const Matrix& out);

}  // namespace narrowmm::cuda
