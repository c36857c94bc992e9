// Plans how tokens become a GEMM's operand: in place, copied, widened or quantised.
#include <algorithm>
#include <stdexcept>

#include "cuda/plan/steps/support.h"
#include "numerics/formats/format_list.h"

namespace narrowmm::cuda {

using namespace stages;
using namespace support;

namespace {

RowSelection selection_of(const LiveRows& live) {
  return {.total = live.total, .per_batch = live.per_batch, .row_batch = live.row_batch};
}

int64_t padded_columns(const Matrix& x) {
  return divide_up(x.columns, kChunkValues) * kChunkValues;
}

Matrix reserve_elements(Plan& plan, const Matrix& x, Format element) {
  return plan_matrix(plan, element, x.batches, x.rows, x.columns);
}

void reserve_scales(Plan& plan, Matrix& staged, int64_t per_row) {
  staged.scale_row_stride = per_row;
  staged.scale_batch_stride = staged.rows * per_row;
  staged.scales = plan.scratch<float>(staged.batches * staged.scale_batch_stride);
}

TokenOperand operand_of(const Matrix& matrix, Format element, TokenScales scale_kind) {
  const bool batched = matrix.batches > 1;
  return {.element = element,
          .data = matrix.data,
          .row_stride_bytes = matrix.row_stride_bytes,
          .batch_stride_bytes = batched ? matrix.batch_stride_bytes : 0,
          .scale_kind = scale_kind,
          .scales = scale_kind == TokenScales::kNone ? nullptr : static_cast<float*>(matrix.scales),
          .scale_column_stride = matrix.scale_column_stride,
          .scale_row_stride = matrix.scale_row_stride,
          .scale_batch_stride = batched ? matrix.scale_batch_stride : 0};
}

void require_element(Format format, const TokenRecipe& recipe) {
  if (!recipe.is_narrow() || formats::format_info(format).runs_in_fp8()) return;
  throw std::logic_error(std::string(formats::format_info(format).name) +
                         " tokens cannot run on FP8 tensor cores");
}

bool is_readable_in_place(const Matrix& x, const TokenRecipe& recipe) {
  const auto address_bits = static_cast<int64_t>(reinterpret_cast<uintptr_t>(x.data)) |
                            x.row_stride_bytes | (x.batches > 1 ? x.batch_stride_bytes : 0);
  return (recipe.is_narrow() || x.format == recipe.element) && address_bits % 16 == 0 &&
         x.row_stride_bytes <= kMostRowStrideBytes && is_plain(x) &&
         formats::format_info(x.format).group_rows == 1;
}

TokenJob quantize_tokens(Plan& plan, const Matrix& x, const TokenRecipe& recipe) {
  const formats::FormatInfo info = formats::format_info(*recipe.format);
  if (info.group_rows > 1) {
    throw std::invalid_argument(std::string("the activation format is ") + info.name +
                                ", expected one whose scales stay in a row, such as fp8_group");
  }
  const bool measured = info.has_global_scale && !recipe.global_scale;
  QuantizeParams params{.in = x,
                        .out = reserve_elements(plan, x, recipe.element),
                        .stored_columns = padded_columns(x),
                        .live = selection_of(recipe.live)};
  Matrix& out = params.out;
  out.format = *recipe.format;
  if (info.group_size != formats::kWholeRow)
    out.column_phase = recipe.column_phase % info.group_size;
  require_element(out.format, recipe);

  const TokenScales scale_kind = token_scales_of(out.format, measured);
  if (scale_kind != TokenScales::kNone) {
    reserve_scales(plan, out, scale_kind == TokenScales::kPerRow ? 1 : formats::scale_columns(out));
  }
  if (measured) params.row_scales = static_cast<float*>(out.scales);
  if (info.has_global_scale && !measured) {
    params.global_scale = *recipe.global_scale;
    if (x.batches == 1 && recipe.live.row_batch == nullptr) params.global_scale.stride = 0;
  }
  TokenJob job{operand_of(out, recipe.element, scale_kind),
               make_quantize_job(params, recipe.is_narrow() ? out.format : recipe.element)};
  job.operand.global_scale = params.global_scale;
  return job;
}

TokenJob pass_tokens(Plan& plan, const Matrix& x, const TokenRecipe& recipe) {
  require_element(x.format, recipe);
  const TokenScales scale_kind = token_scales_of(x.format, false);
  const bool in_place = is_readable_in_place(x, recipe);
  Matrix staged;
  if (!in_place) {
    staged = reserve_elements(plan, x, recipe.element);
    if (scale_kind != TokenScales::kNone) reserve_scales(plan, staged, formats::scale_columns(x));
  }
  TokenJob job{operand_of(in_place ? x : staged, recipe.element, scale_kind)};
  if (formats::format_info(x.format).has_global_scale) {
    job.operand.global_scale = {1, x.global_scale, x.batches > 1 ? x.global_scale_stride : 0};
  }
  if (!in_place) {
    staged.columns = padded_columns(x);
    job.copy = {.in = x,
                .out = staged,
                .live = selection_of(recipe.live),
                .keep_fp32_scales = true,
                .row_scales = static_cast<float*>(staged.scales)};
  }
  return job;
}

TokenJob narrow_tokens(Plan& plan, const Matrix& x, const TokenRecipe& recipe) {
  Matrix out = reserve_elements(plan, x, recipe.element);
  reserve_scales(plan, out, 1);
  return {
      .operand = operand_of(out, recipe.element, TokenScales::kPerRow),
      .narrow = NarrowParams{x, out, selection_of(recipe.live), static_cast<float*>(out.scales)}};
}

void add_narrow(Plan& plan, const NarrowParams& params) {
  constexpr int kRun = 8;
  const int64_t warps = divide_up(params.in.columns, int64_t{kRun} * 32);
  const auto threads = static_cast<int>(std::clamp<int64_t>(warps * 32, 32, kRowThreads));
  plan.add(stage_kernel("cuda/kernels/layer/narrow.cuh", "narrow_kernel", kRun),
           row_launch(plan, params.in.batches * params.in.rows * threads, params.live, threads),
           params);
}

}  // namespace

TokenScales token_scales_of(Format format, bool scale_per_row) {
  const formats::FormatInfo info = formats::format_info(format);
  if (info.has_global_scale) return scale_per_row ? TokenScales::kPerRow : TokenScales::kNone;
  if (info.scale_bytes != 4) return TokenScales::kNone;
  return info.group_size == formats::kWholeRow ? TokenScales::kPerRow : TokenScales::kPerGroup;
}

Matrix plan_matrix(Plan& plan, Format format, int64_t batches, int64_t rows, int64_t columns) {
  constexpr int kColumnMultiple = 32;  // so that a row starts on a sector, whatever the element
  Matrix matrix{.format = format, .batches = batches, .rows = rows, .columns = columns};
  matrix.row_stride_bytes =
      divide_up(columns, kColumnMultiple) * kColumnMultiple * formats::format_info(format).bits / 8;
  matrix.batch_stride_bytes = rows * matrix.row_stride_bytes;
  matrix.data = plan.scratch<std::byte>(batches * matrix.batch_stride_bytes);
  return matrix;
}

TokenJob support::make_token_job(Plan& plan, const Matrix& x, const TokenRecipe& recipe) {
  const bool quantizes = recipe.format && formats::format_info(*recipe.format).is_quantized() &&
                         !formats::format_info(x.format).is_quantized();
  if (quantizes) return quantize_tokens(plan, x, recipe);
  return x.format == Format::kFp32 ? narrow_tokens(plan, x, recipe) : pass_tokens(plan, x, recipe);
}

void support::add_tokens(Plan& plan, TokenJob& job, LaunchOrder order) {
  if (job.quantize) {
    job.quantize->params.order = order;
    add_quantize(plan, *job.quantize);
  } else if (job.copy) {
    job.copy->order = order;
    add_dequantize(plan, *job.copy);
  } else if (job.narrow) {
    job.narrow->order = order;
    add_narrow(plan, *job.narrow);
  }
}

void plan_narrow_slots(Plan& plan, const Matrix& rows, const Dispatch& dispatch,
                       const Matrix& out) {
  add_narrow(plan, {.in = rows,
                    .out = out,
                    .scales = dispatch.slot_weights,
                    .slot_to_row = dispatch.slot_to_row});
}

TokenOperand plan_tokens(Plan& plan, const Matrix& x, const TokenRecipe& recipe) {
  TokenJob job = make_token_job(plan, x, recipe);
  add_tokens(plan, job, LaunchOrder::kWaitFirst);
  return job.operand;
}

}  // namespace narrowmm::cuda
