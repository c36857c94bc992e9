// Tensors to Matrix views.
#include "core/limits.h"
#include "numerics/addressing.h"
#include "numerics/formats/format_list.h"
#include "ops/views.h"
#include "torch/call.h"
#include "torch/regions.h"

namespace narrowmm::pytorch {
namespace {

using ops::Name;

int64_t round_up(int64_t count, int64_t multiple) {
  return (count + multiple - 1) / multiple * multiple;
}

// A tensor as batches of lines of items.
struct Grid {
  Folded batches;
  Folded lines;
  Folded items;
};

// The last `item_dims` dimensions are a line. One before them counts lines, or all do.
std::optional<Grid> grid_of(const Tensor& tensor, Leading leading, int item_dims = 1,
                            int line_dims = 1) {
  const int items_from = tensor.dims() - item_dims;
  const int lines_from = leading == Leading::kRows ? 0 : std::max(items_from - line_dims, 0);
  const auto batches = tensor.fold(0, lines_from);
  const auto lines = tensor.fold(lines_from, items_from);
  const auto items = tensor.fold(items_from, tensor.dims());
  if (!batches || !lines || !items) return std::nullopt;
  return Grid{*batches, *lines, *items};
}

bool has_dense_lines(const Grid& grid) {
  if (grid.batches.size * grid.lines.size * grid.items.size == 0) return true;
  return (grid.items.size == 1 || grid.items.stride == 1) &&
         (grid.lines.size == 1 || grid.lines.stride >= grid.items.size) &&
         (grid.batches.size == 1 || grid.batches.stride >= grid.items.size);
}

// The lines and bytes per line that `data` must have at least.
std::pair<int64_t, int64_t> extent_of(const Matrix& matrix) {
  const int64_t rows = formats::stored_rows(matrix);
  constexpr int kBlock = formats::kBlockMajorBytes;
  if (formats::is_packed(matrix.layout)) return {1, formats::packed_matrix_bytes(matrix)};
  if (matrix.layout == Layout::kColumnMajor) {
    return {matrix.columns, rows * formats::format_info(matrix.format).bits / 8};
  }
  if (matrix.layout == Layout::kBlockMajor) {
    return {round_up(ops::row_bytes(matrix), kBlock) / kBlock, rows * kBlock};
  }
  return {rows, ops::row_bytes(matrix)};
}

// Strides that nothing steps along are given aligned values, so that they hinder no fast path.
void set_data(Matrix& matrix, const Tensor& data, const Grid& grid) {
  const int item_bytes = data.item_bytes();
  matrix.data = data.data;
  matrix.batches = grid.batches.size;
  matrix.row_stride_bytes = grid.lines.size > 1 ? grid.lines.stride * item_bytes
                                                : round_up(grid.items.size * item_bytes, 16);
  matrix.batch_stride_bytes = grid.batches.size > 1 ? grid.batches.stride * item_bytes
                                                    : grid.lines.size * matrix.row_stride_bytes;
  if (formats::is_packed(matrix.layout)) matrix.row_stride_bytes = 0;
  matrix.packed_version = packed::kVersion;
}

Format format_of(Name name, const Entry& entry, const Tensor& data) {
  const std::optional<Format> format = float_format(data.dtype);
  if (!entry.has_format) {
    if (format) return *format;
    refuse(name.function,
           "{} is {}, expected torch.bfloat16, torch.float16, torch.float32 or a QTensor",
           name.argument, dtype_name(data.dtype));
  }
  const Format stated = entry.view.format;
  if (ops::is_float(stated) ? format != stated : data.item_bytes() != 1) {
    refuse(name.function, "the data of {} is {}, which cannot hold {}", name.argument,
           dtype_name(data.dtype), ops::name_of(stated));
  }
  return stated;
}

}  // namespace

void Call::matrix(const char* argument, Matrix& matrix, Leading leading, Access access) {
  const Entry* given = row(argument, "matrix", access);
  if (given == nullptr) return;
  const Entry& found = *given;
  const Name name{function, argument};
  const Tensor* data = &tensor(argument);
  const bool weights = leading == Leading::kWeights;
  if (weights) leading = Leading::kBatches;
  matrix = found.view;
  matrix.format = format_of(name, found, *data);
  const formats::FormatInfo info = formats::format_info(matrix.format);

  const int item_dims = matrix.layout == Layout::kBlockMajor ? 2 : 1;
  const int line_dims = formats::is_packed(matrix.layout) ? 0 : 1;
  const int least_dims = item_dims + (weights ? line_dims : 0);
  if (data->dims() < least_dims) {
    refuse(function, "{} has shape {}, expected at least {} dimensions", name.argument,
           data->shape(), least_dims);
  }
  // Only rows that share no scale and no padding with their neighbours can be regrouped.
  const bool separate_rows =
      !found.has_size && info.group_rows == 1 && matrix.row_map.shuffle == 0 &&
      matrix.scale_layout == ScaleLayout::kLinear &&
      (found.parts[kGlobalScale] == nullptr || tensor(argument, kGlobalScale).numel() == 1);
  const Leading folding = separate_rows ? leading : Leading::kBatches;

  std::optional<Grid> grid = grid_of(*data, folding, item_dims, line_dims);
  if (grid && !has_dense_lines(*grid) && weights && !found.has_size && info.bits >= 8 &&
      has_dense_lines({grid->batches, grid->items, grid->lines})) {
    std::swap(grid->lines, grid->items);
    matrix.layout = Layout::kColumnMajor;
  }
  if (!grid || !has_dense_lines(*grid)) {
    if (found.written) {
      refuse(function,
             "{} is a transposed or irregular view, expected contiguous, evenly spaced rows",
             name.argument);
    }
    const int64_t items = data->numel();
    if (items > 0 && items / data->sizes.back() > kMaxRows) {
      refuse(function, "{} has shape {}, expected at most {} rows in all", argument, data->shape(),
             kMaxRows);
    }
    data = &copy_of(argument, *data, data->dtype);
    grid = grid_of(*data, folding, item_dims, line_dims);
  }
  const Grid shape = grid.value_or(Grid{});
  set_data(matrix, *data, shape);
  if (folding != leading && matrix.batches != 1) {
    refuse(function,
           "{} holds {} matrices with scales of their own, expected one: make it 2-D before "
           "quantising",
           name.argument, matrix.batches);
  }

  if (!found.has_size) {
    const bool transposed = matrix.layout == Layout::kColumnMajor;
    matrix.rows = (transposed ? shape.items : shape.lines).size;
    matrix.columns = (transposed ? shape.lines : shape.items).size * (info.bits == 4 ? 2 : 1);
  }
  if (found.has_size || found.view.layout != Layout::kRowMajor || matrix.row_map.step != 1) {
    const auto [lines, bytes] = extent_of(matrix);
    if (shape.lines.size < lines || shape.items.size * data->item_bytes() < bytes) {
      refuse(function, "the data of {} has shape {}, too small for {} {} of shape {}",
             name.argument, data->shape(), ops::name_of(matrix.layout), info.name,
             ops::shape_of(matrix));
    }
  }
  if (found.has_format) add_scales(found, argument, folding, matrix);
}

void Call::add_scales(const Entry& found, const char* argument, Leading leading, Matrix& matrix) {
  const formats::FormatInfo info = formats::format_info(matrix.format);
  if (found.parts[kGlobalScale] != nullptr) {
    const PerBatch scale = floats(argument, kGlobalScale, matrix.batches);
    matrix.global_scale = const_cast<float*>(scale.values);
    matrix.global_scale_stride = scale.stride;
  }
  if (matrix.layout == Layout::kSparse) {
    const Tensor& metadata = contiguous(argument, kMetadata);
    const int64_t bytes = matrix.batches * formats::stored_rows(matrix) *
                          (matrix.columns / (info.bits == 4 ? 16 : 8));
    if (metadata.dtype != aoti_torch_dtype_uint8() || metadata.numel() != bytes) {
      refuse(function, "the metadata of {} is {} {}, expected {} values of torch.uint8", argument,
             dtype_name(metadata.dtype), metadata.shape(), bytes);
    }
    matrix.metadata = static_cast<uint8_t*>(metadata.data);
  }
  if (info.scale_bytes == 0 || formats::is_packed(matrix.layout)) return;

  if (matrix.group_size < 0) refuse(function, "{} has no group size", argument);
  const int64_t rows = formats::scale_rows(matrix);
  const int64_t columns = formats::scale_columns(matrix);
  const Tensor* scales = &tensor(argument, kScales);
  if (scales->item_bytes() != info.scale_bytes || scales->dims() == 0) {
    refuse(function, "the scales of {} are {} {}, expected {} bytes each for {}", argument,
           dtype_name(scales->dtype), scales->shape(), info.scale_bytes, info.name);
  }
  // Zero points go by the scales' strides.
  const Tensor* zeros = info.has_zero_points ? &tensor(argument, kZeroPoints) : nullptr;
  if (zeros != nullptr && (zeros->dtype != aoti_torch_dtype_int8() ||
                           !std::ranges::equal(zeros->sizes, scales->sizes))) {
    refuse(function, "the zero points of {} are {} {}, expected torch.int8 {}", argument,
           dtype_name(zeros->dtype), zeros->shape(), scales->shape());
  }
  if (matrix.scale_layout != ScaleLayout::kLinear || !grid_of(*scales, leading) ||
      (zeros != nullptr && !std::ranges::equal(zeros->strides, scales->strides))) {
    scales = &contiguous(argument, kScales);
    if (zeros != nullptr) zeros = &contiguous(argument, kZeroPoints);
  }
  matrix.scales = scales->data;
  if (zeros != nullptr) matrix.zero_points = static_cast<int8_t*>(zeros->data);

  if (matrix.scale_layout != ScaleLayout::kLinear) {
    matrix.scale_row_stride = round_up(columns, 4);
    matrix.scale_batch_stride =
        round_up(rows, formats::scale_tile_rows(matrix.scale_layout)) * matrix.scale_row_stride;
    // A stated size may be the corner of padded matrices, whose scales then show their own size.
    if (found.has_size && scales->dims() == 3 && scales->sizes[0] == matrix.batches &&
        scales->sizes[1] % formats::scale_tile_rows(matrix.scale_layout) == 0 &&
        scales->sizes[1] >= rows && scales->sizes[2] % 4 == 0 && scales->sizes[2] >= columns) {
      matrix.scale_row_stride = scales->sizes[2];
      matrix.scale_batch_stride = scales->sizes[1] * scales->sizes[2];
    }
    if (scales->numel() != matrix.batches * matrix.scale_batch_stride) {
      refuse(function, "the tiled scales of {} have shape {}, expected {} for each of {} matrices",
             argument, scales->shape(), matrix.scale_batch_stride, matrix.batches);
    }
    return;
  }
  const Grid grid = grid_of(*scales, leading).value_or(Grid{});
  // With a stated size, the tensors may be padded beyond it.
  const bool fits = found.has_size ? grid.lines.size >= rows && grid.items.size >= columns
                                   : grid.lines.size == rows && grid.items.size == columns;
  if (!fits || grid.batches.size != matrix.batches) {
    refuse(function, "the scales of {} have shape {}, expected {} for {} of shape {}", argument,
           scales->shape(),
           ops::shape_of({.batches = matrix.batches, .rows = rows, .columns = columns}), info.name,
           ops::shape_of(matrix));
  }
  matrix.scale_batch_stride = grid.batches.size > 1 ? grid.batches.stride : 0;
  matrix.scale_row_stride = grid.lines.stride;
  matrix.scale_column_stride = grid.items.stride;
}

void Call::finish_out(Matrix& out, Leading leading, int64_t columns) {
  scope = Scope::kCall;
  const Entry* dtype = value_row("out_dtype", "dtype");
  scope = Scope::kInternal;
  if (mode == Mode::kList) return;
  if (has("out")) {
    if (dtype != nullptr && dtype->view.format != out.format) {
      refuse(function, "out is {}, expected out_dtype, {}",
             ops::is_float(out.format) ? dtype_name(tensor("out").dtype) : ops::name_of(out.format),
             dtype_name(float_dtype(dtype->view.format)));
    }
    return check_leading_like_x("out");
  }
  const Tensor& x = tensor("x");
  out = {.format =
             dtype != nullptr ? dtype->view.format : float_format(x.dtype).value_or(Format::kBf16),
         .columns = columns};
  needs_.result_dtype = float_dtype(out.format);
  needs_.result_sizes.assign(x.sizes.begin(), x.sizes.end());
  needs_.result_sizes.back() = columns;
  const Device device = mode == Mode::kRun ? device_ : meta_device();
  result = Tensor::empty(needs_.result_sizes, needs_.result_dtype, device);
  if (mode == Mode::kPlan) result->data = pointer_to(cuda::Binding::slot(kResultRegion));
  const Grid grid = grid_of(*result, leading).value_or(Grid{});
  out.rows = grid.lines.size;
  set_data(out, *result, grid);
}

void Call::read_out_global_scale(Matrix& out, int64_t batches) {
  if (tensor_row("out_global_scale") == nullptr) return;
  const PerBatch scale = floats("out_global_scale", kData, std::max(batches, out.batches));
  out.global_scale = const_cast<float*>(scale.values);
  out.global_scale_stride = scale.stride;
}

}  // namespace narrowmm::pytorch
