#include "narrowmm/quantize.h"

#include "cpu/backend.h"
#include "cuda/plan/backend.h"
#include "numerics/addressing.h"
#include "numerics/formats/format_list.h"
#include "ops/checks.h"

namespace narrowmm {
namespace {

using namespace ops;

// Returns whether there is anything to do.
bool check_copy(const char* function, const Context& context, const Matrix& in, const Matrix& out) {
  check_runnable(function, context);
  check_shape({function, "out"}, out, in.batches, in.rows, in.columns, "the shape of x");
  check_readable({function, "x"}, in);
  check_writable({function, "out"}, out);
  check_apart({function, "out"}, memory_of(out), "x", memory_of(in));
  return !is_empty(out);
}

void check_convertible(const Matrix& in, const Matrix& out) {
  constexpr const char* kFunction = "convert";
  check_view({kFunction, "x"}, in);
  check_view({kFunction, "out"}, out);
  if (out.format != in.format) {
    refuse(kFunction, "out is {}, expected {} like x", name_of(out.format), name_of(in.format));
  }
  if (formats::group_size(out) != formats::group_size(in) || out.row_phase != in.row_phase ||
      out.column_phase != in.column_phase) {
    refuse(kFunction, "out differs from x in group_size or phase, expected the same scale blocks");
  }
  if (out.layout == Layout::kSparse) {
    refuse(kFunction, "out is sparse, expected a dense layout: choosing what to keep is lossy");
  }
}

bool fits_packed8(const Context& context, const Matrix& weights) {
  if (weights.layout == Layout::kPacked8 || is_empty(weights)) return true;
  if (context.backend == Backend::kCuda && context.device == kOfflineDevice) return true;
  check_readable({"pack", "w"}, weights);
  return context.backend == Backend::kCpu ? cpu::fits_packed8(context, weights)
                                          : cuda::fits_packed8(context, weights);
}

bool runs_in_place(const Matrix& weights) {
  if (weights.layout == Layout::kColumnMajor) return false;
  if (weights.layout == Layout::kSparse && !formats::format_info(weights.format).has_sparse_mma()) {
    return false;
  }
  // Bulk copies need an address and strides in multiples of 16 bytes.
  const auto suits = [](int64_t stride_bytes) {
    return stride_bytes > 0 && stride_bytes % 16 == 0;
  };
  return reinterpret_cast<uintptr_t>(weights.data) % 16 == 0 && suits(weights.row_stride_bytes) &&
         (weights.batches <= 1 || suits(weights.batch_stride_bytes));
}

}  // namespace

Matrix describe(Format format, int64_t batches, int64_t rows, int64_t columns, int32_t group_size) {
  Matrix matrix{.format = format, .batches = batches, .rows = rows, .columns = columns};
  matrix.group_size = group_size;
  check_view({"describe", "the matrix"}, matrix);
  matrix.row_stride_bytes = row_bytes(matrix);
  matrix.batch_stride_bytes = rows * matrix.row_stride_bytes;
  matrix.scale_row_stride = formats::scale_columns(matrix);
  matrix.scale_batch_stride = formats::scale_rows(matrix) * matrix.scale_row_stride;
  return matrix;
}

void quantize(const Context& context, const Matrix& in, const Matrix& out,
              const QuantizeOptions& options) {
  constexpr const char* kFunction = "quantize";
  check_float_view({kFunction, "x"}, in);
  check_row_major({kFunction, "out"}, out);
  check_quantizable({kFunction, "out"}, out.format);
  if (is_float(out.format)) {
    refuse(kFunction, "out is {}, expected a quantised format", name_of(out.format));
  }
  if (options.search && !formats::format_info(out.format).has_search) {
    refuse(kFunction, "search has no effect on {}, expected a 4-bit format", name_of(out.format));
  }
  if (options.search && (options.global_scale_encodes || out.column_phase % 2 != 0)) {
    refuse(kFunction, "search takes neither global_scale_encodes nor an odd column_phase");
  }
  if (options.measure_global_scale && options.global_scale_encodes) {
    refuse(kFunction, "global_scale_encodes has no effect on a scale that is measured");
  }
  if (!check_copy(kFunction, context, in, out)) return;
  if (options.measure_global_scale && formats::format_info(out.format).has_global_scale &&
      (out.global_scale == nullptr || (out.batches > 1 && out.global_scale_stride == 0))) {
    refuse(kFunction, "out has no room for a global scale per matrix, expected {} to be measured",
           out.batches);
  }
  (context.backend == Backend::kCpu ? cpu::quantize : cuda::quantize)(context, in, out, options);
}

void dequantize(const Context& context, const Matrix& in, const Matrix& out) {
  constexpr const char* kFunction = "dequantize";
  check_view({kFunction, "x"}, in);
  check_float_view({kFunction, "out"}, out);
  if (!check_copy(kFunction, context, in, out)) return;
  (context.backend == Backend::kCpu ? cpu::dequantize : cuda::dequantize)(context, in, out);
}

void prepare_convert(const Context& context, const Matrix& in, const Matrix& out) {
  check_convertible(in, out);
  if (context.backend == Backend::kCuda && !is_empty(out)) cuda::prepare_convert(context, in, out);
}

void convert(const Context& context, const Matrix& in, const Matrix& out) {
  constexpr const char* kFunction = "convert";
  check_convertible(in, out);
  if (!check_copy(kFunction, context, in, out)) return;
  if (out.layout == Layout::kPacked8 && !fits_packed8(context, in)) {
    refuse(kFunction,
           "the scales within a row of x span too wide a range for packed8, expected the view that "
           "packed_view() gives");
  }
  (context.backend == Backend::kCpu ? cpu::convert : cuda::convert)(context, in, out);
}

Matrix packed_view(const Context& context, const Matrix& weights, Format token_format) {
  constexpr Name kName{"pack", "w"};
  check_context(kName.function, context);
  check_projection(kName, {weights},
                   weights.layout == Layout::kPacked8 ? formats::kPacked8Tokens : token_format);
  check_pair(kName, token_format, weights.format);
  const formats::FormatInfo info = formats::format_info(weights.format);

  Matrix view = weights;
  view.data = nullptr;
  view.scales = nullptr;
  view.zero_points = nullptr;
  if (!info.is_packable() && runs_in_place(weights)) return view;

  view.row_map = {};
  view.metadata = nullptr;
  view.scale_layout = ScaleLayout::kLinear;
  view.scale_column_stride = 1;
  view.scale_row_stride = formats::scale_columns(view);
  view.scale_batch_stride = formats::scale_rows(view) * view.scale_row_stride;
  if (!info.is_packable()) {
    view.layout = Layout::kRowMajor;
    view.row_stride_bytes = (row_bytes(view) + 15) / 16 * 16;
    view.batch_stride_bytes = view.rows * view.row_stride_bytes;
    return view;
  }
  const bool fp8 = info.has_packed8 && formats::format_info(token_format).runs_in_fp8() &&
                   (context.backend == Backend::kCpu || cuda::uses_fp8(context)) &&
                   fits_packed8(context, weights);
  view.layout = fp8 ? Layout::kPacked8 : Layout::kPacked16;
  view.packed_version = packed::kVersion;
  view.row_stride_bytes = 0;
  view.batch_stride_bytes = formats::packed_matrix_bytes(view);
  return view;
}

}  // namespace narrowmm
