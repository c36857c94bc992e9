// Plain uniform GEMMs on cuBLASLt, with the same bits on every rerun.
//
// Both operands are row-major with no row map or phase, and every address and stride is a multiple
// of 16 bytes. `out` is FP32, BF16 or FP16. There is no activation, token, channel or output scale.
// A bias is one vector in out's type, of 16 bits. The pairs, x first:
//
//   bf16 x bf16, fp16 x fp16   out in the same type or FP32; batched too
//   fp8 x fp8                  batches share their global scales
//   fp8_row x fp8_row          Hopper, one batch; contiguous scales
//   fp8_group x fp8_block      Hopper, one batch; x.rows and n are multiples of 4. Scales that do
//                              not lie as cuBLASLt takes them are copied first.
//
// Row-major out = x * weights^T is column-major out^T = weights * x^T: A is the weights, B is x.
#include <limits>
#include <stdexcept>

#include "core/error.h"
#include "cuda/blas/lt.h"
#include "cuda/blas/lt_library.h"
#include "cuda/kernels/scales/restride_params.h"
#include "cuda/plan/steps/support.h"
#include "cuda/plan/strategy.h"
#include "numerics/formats/format_list.h"

namespace narrowmm::cuda {
namespace {

using blas::Scaling;
using blas::Type;
using formats::Fp8Scaling;
using support::divide_up;
using support::is_aligned;

constexpr int kAlignmentBytes = 16;

Fp8Scaling fp8_scaling(const Matrix& matrix) {
  return formats::format_info(matrix.format).fp8_scaling;
}

bool is_one(const PerBatch& number) { return number.values == nullptr && number.value == 1; }

bool is_plain_view(const Matrix& matrix) {
  const int64_t row_bytes = matrix.columns * formats::format_info(matrix.format).bits / 8;
  return matrix.layout == Layout::kRowMajor && matrix.scale_layout == ScaleLayout::kLinear &&
         matrix.row_map.step == 1 && matrix.row_map.shuffle == 0 && matrix.row_phase == 0 &&
         matrix.column_phase == 0 && matrix.columns > 0 && matrix.rows <= INT32_MAX &&
         is_aligned(matrix.data) && is_aligned(matrix.scales) && is_aligned(matrix.global_scale) &&
         matrix.row_stride_bytes >= row_bytes && matrix.row_stride_bytes <= INT32_MAX &&
         matrix.row_stride_bytes % kAlignmentBytes == 0 &&
         (matrix.batches == 1 || matrix.batch_stride_bytes % kAlignmentBytes == 0);
}

bool has_plain_epilogue(const GemmArgs& args) {
  return args.activation.kind == ActivationKind::kNone && is_one(args.activation.input_scale) &&
         is_one(args.output_scale) && args.token_scale.data == nullptr &&
         args.up.channel_scale.data == nullptr && args.out.global_scale == nullptr &&
         !formats::format_info(args.out.format).is_quantized();
}

bool has_plain_bias(const GemmArgs& args) {
  const Vector& bias = args.up.bias;
  return bias.data == nullptr ||
         (bias.format == args.out.format && bias.format != Format::kFp32 && is_aligned(bias.data) &&
          (args.out.batches == 1 || bias.batch_stride == 0));
}

bool is_supported_pair(const Card& card, const GemmArgs& args) {
  const Format x = args.x.format;
  const Format weights = args.up.weights.format;
  if (x == Format::kBf16 || x == Format::kFp16) {
    return weights == x && (args.out.format == x || args.out.format == Format::kFp32);
  }
  const formats::FormatInfo info = formats::format_info(weights);
  if (!info.runs_in_fp8() || x != info.natural_tokens || info.group_size < 128) return false;
  if (info.fp8_scaling == Fp8Scaling::kTensor) return card.fp8_mma;
  return info.fp8_scaling != Fp8Scaling::kGroup && card.hopper && args.out.batches == 1;
}

bool has_readable_scales(const Matrix& matrix) {
  switch (fp8_scaling(matrix)) {
    case Fp8Scaling::kNone:
      return true;
    case Fp8Scaling::kTensor:
      return matrix.global_scale == nullptr || matrix.batches == 1 ||
             matrix.global_scale_stride == 0;
    case Fp8Scaling::kRow:
      return matrix.scale_row_stride == 1;
    case Fp8Scaling::kGroup:
    case Fp8Scaling::kBlock:
      return matrix.rows % 4 == 0;
  }
  throw std::logic_error("unknown scaling");
}

// cuBLASLt takes tokens' group scales column by column, and block scales in rows of a multiple of
// 4. Nothing if they lie so already, or are neither.
std::optional<stages::RestrideParams> restriding_of(const Matrix& matrix) {
  const bool by_column = fp8_scaling(matrix) == Fp8Scaling::kGroup;
  if (!by_column && fp8_scaling(matrix) != Fp8Scaling::kBlock) return {};
  stages::RestrideParams params{.from = static_cast<const float*>(matrix.scales),
                                .line_stride = matrix.scale_row_stride,
                                .item_stride = matrix.scale_column_stride,
                                .lines = static_cast<int32_t>(formats::scale_rows(matrix)),
                                .items = static_cast<int32_t>(formats::scale_columns(matrix))};
  if (by_column) {
    std::swap(params.line_stride, params.item_stride);
    std::swap(params.lines, params.items);
  }
  params.to_line_stride = static_cast<int32_t>(divide_up(params.items, 4) * 4);
  const bool one_line = by_column && params.lines == 1;
  if (params.item_stride == 1 && (one_line || params.line_stride == params.to_line_stride))
    return {};
  return params;
}

// The call, with its scales where cuBLASLt can read them.
GemmArgs plan_scales(Plan& plan, GemmArgs args) {
  for (Matrix* matrix : {&args.x, &args.up.weights}) {
    std::optional<stages::RestrideParams> params = restriding_of(*matrix);
    if (!params) continue;
    const int64_t count = int64_t{params->lines} * params->to_line_stride;
    matrix->scales = params->to = plan.scratch<float>(count);
    plan.add(support::stage_kernel("cuda/kernels/scales/restride.cuh", "restride_kernel"),
             {divide_up(count, stages::kRestrideThreads), stages::kRestrideThreads}, *params);
  }
  return args;
}

// Null if there is none.
const char* obstacle(const Context& context, const GemmArgs& args) {
  const Matrix& weights = args.up.weights;
  if (args.options.batch_invariant) return "its bits depend on the batch";
  if (args.batches.kind != BatchKind::kUniform) return "it takes only batches of equal size";
  if (!is_supported_pair(card_of(context), args)) {
    return "it takes bf16, fp16 or fp8 pairs, and on Hopper one fp8_row x fp8_row or "
           "fp8_group x fp8_block matrix; 16-bit inputs give their own type or FP32";
  }
  if (!has_plain_epilogue(args)) return "it takes no activation, extra scale or quantised output";
  if (!has_plain_bias(args)) return "it takes one aligned 16-bit bias in the output's type";
  if (!is_plain_view(args.x) || !is_plain_view(weights) || !is_plain_view(args.out) ||
      args.x.columns != weights.columns || args.out.columns != weights.rows ||
      args.out.rows != args.x.rows) {
    return "it takes whole row-major matrices, with addresses and strides in multiples of 16 bytes";
  }
  if (!has_readable_scales(args.x) || !has_readable_scales(weights)) {
    return "it takes one global scale, contiguous row scales, or block scales with row counts in "
           "multiples of 4";
  }
  return nullptr;
}

Type type_of(Format format) {
  if (format == Format::kFp32) return Type::kFp32;
  if (format == Format::kFp16) return Type::kFp16;
  return format == Format::kBf16 ? Type::kBf16 : Type::kE4m3;
}

Scaling scaling_of(const Matrix& matrix) {
  switch (fp8_scaling(matrix)) {
    case Fp8Scaling::kNone:
    case Fp8Scaling::kTensor:
      return Scaling::kTensor;
    case Fp8Scaling::kRow:
      return Scaling::kOuter;
    case Fp8Scaling::kGroup:
      return Scaling::kGroup;
    case Fp8Scaling::kBlock:
      return Scaling::kBlock;
  }
  throw std::logic_error("unknown scaling");
}

blas::Operand operand_of(const Matrix& matrix, bool transposed) {
  const int bytes = formats::format_info(matrix.format).bits / 8;
  const Scaling scaling = scaling_of(matrix);
  return {.data = matrix.data,
          .leading_dimension = matrix.row_stride_bytes / bytes,
          .transposed = transposed,
          .batch_stride = matrix.batches == 1 ? 0 : matrix.batch_stride_bytes / bytes,
          .scales = scaling == Scaling::kTensor ? matrix.global_scale : matrix.scales,
          .scaling = scaling};
}

LtCall call_of(const Context& context, const GemmArgs& args) {
  const Format format = args.x.format;
  const blas::Operand out = operand_of(args.out, false);
  // Block scales are applied in FP32 every 128 products anyway.
  const bool can_skip_promotion = fp8_scaling(args.x) != Fp8Scaling::kGroup;
  return {.context = context,
          .problem = {.m = args.out.columns,
                      .n = args.out.rows,
                      .k = args.x.columns,
                      .batches = args.out.batches,
                      .a = operand_of(args.up.weights, true),
                      .b = operand_of(args.x, false),
                      .c = {args.out.data, out.leading_dimension, out.batch_stride},
                      .types = blas::Types::of(type_of(format), type_of(args.out.format)),
                      .bias = args.up.bias.data,
                      .fast_accum = args.options.fast_accum && can_skip_promotion},
          .workspace_limit_bytes = blas::kWorkspaceBytes};
}

class CublasLt : public Strategy<GemmArgs> {
  static constexpr const char* kConfig = "cublaslt";

 public:
  bool owns(std::string_view config) const override { return config == kConfig; }

  bool supports(const Context& context, const GemmArgs& args) const override {
    return context.device != kOfflineDevice && obstacle(context, args) == nullptr &&
           has_lt_library() && lt_default(call_of(context, args));
  }

  // The algorithm changes with the rows and the strides, so this is the most that any may take.
  int64_t scratch_bytes(const Context& context, const GemmArgs& args) const override {
    if (obstacle(context, args) != nullptr) return 0;
    Plan plan(context);
    plan_scales(plan, args);
    plan.scratch<char>(blas::kWorkspaceBytes);
    return plan.scratch_bytes();
  }

  std::vector<std::string> configs(const Context&, const GemmArgs&) const override {
    return {kConfig};
  }

  // Its tiles are not known, so it is only ranked: first or last. With many rows the arithmetic is
  // the limit, which it reaches. A single tile of rows against a long K is ours, because we split
  // K. So is a block-scaled product whose 128 x 128 tiles would leave most SMs idle, or
  // which is too short to repay a copy of its scales.
  double estimate(const Context& context, const GemmArgs& args) const override {
    const bool long_k = args.x.columns >= 2 * args.out.columns;
    const int64_t tiles = divide_up(args.out.rows, 128) * divide_up(args.out.columns, 128);
    const bool idles = scaling_of(args.x) == Scaling::kGroup && 3 * tiles < card_of(context).sms;
    const bool copies = restriding_of(args.x) || restriding_of(args.up.weights);
    const int64_t most_rows_of_ours = copies ? 192 : long_k ? 128 : 64;
    const bool wins = args.out.rows > most_rows_of_ours && !idles && context.max_sms == 0;
    return wins ? 0 : std::numeric_limits<double>::infinity();
  }

  Plan plan(const Context& context, const GemmArgs& args) const override {
    const char* reason = obstacle(context, args);
    if (reason != nullptr) refuse("gemm", "cuBLASLt cannot run this call: {}", reason);
    Plan plan(context);
    const LtCall call = call_of(context, plan_scales(plan, args));
    if (context.device == kOfflineDevice) return plan;  // only to compile our part
    const std::optional<LtChoice> choice = lt_default(call);
    if (!choice)
      refuse("gemm", "cuBLASLt cannot run this call: it has no algorithm for these shapes");
    plan_lt_gemm(plan, call, *choice);
    return plan;
  }
};

}  // namespace

const Strategy<GemmArgs>& cublaslt_gemm() {
  static const CublasLt strategy;
  return strategy;
}

}  // namespace narrowmm::cuda
