// Tensors to Matrix views.
#include "numerics/addressing.h"
#include "numerics/formats/format_list.h"
#include "ops/views.h"
#include "torch/call.h"

namespace narrowmm::pytorch {
namespace {

using ops::Name;

const Role kOutGlobalScale{"out_global_scale"};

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
  if (formats::is_packed(matrix.layout)) return {1, ops::packed_matrix_bytes(matrix)};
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

Matrix Call::matrix(const Role& role, Leading leading, bool weights) {
  const Entry& found = entry(role);
  const Name name{function, weights ? label(role) : role.name};
  const Tensor* data = &tensor(role);
  Matrix matrix = found.view;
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
      (found.parts[kGlobalScale] < 0 || tensor(role, kGlobalScale).numel() == 1);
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
    data = &keep(data->contiguous_copy(data->dtype));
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
  if (found.has_format) add_scales(role, folding, matrix);
  return matrix;
}

void Call::add_scales(const Role& role, Leading leading, Matrix& matrix) {
  const Entry& found = entry(role);
  const formats::FormatInfo info = formats::format_info(matrix.format);
  if (found.parts[kGlobalScale] >= 0) {
    const PerBatch scale = floats(role, kGlobalScale, matrix.batches);
    matrix.global_scale = const_cast<float*>(scale.values);
    matrix.global_scale_stride = scale.stride;
  }
  if (matrix.layout == Layout::kSparse) {
    const Tensor& metadata = contiguous(role, kMetadata);
    const int64_t bytes = matrix.batches * formats::stored_rows(matrix) *
                          (matrix.columns / (info.bits == 4 ? 16 : 8));
    if (metadata.dtype != aoti_torch_dtype_uint8() || metadata.numel() != bytes) {
      refuse(function, "the metadata of {} is {} {}, expected {} values of torch.uint8",
             label(role), dtype_name(metadata.dtype), metadata.shape(), bytes);
    }
    matrix.metadata = static_cast<uint8_t*>(metadata.data);
  }
  if (info.scale_bytes == 0 || formats::is_packed(matrix.layout)) return;

  if (matrix.group_size < 0) refuse(function, "{} has no group size", label(role));
  const int64_t rows = formats::scale_rows(matrix);
  const int64_t columns = formats::scale_columns(matrix);
  const Tensor* scales = &tensor(role, kScales);
  if (scales->item_bytes() != info.scale_bytes || scales->dims() == 0) {
    refuse(function, "the scales of {} are {} {}, expected {} bytes each for {}", label(role),
           dtype_name(scales->dtype), scales->shape(), info.scale_bytes, info.name);
  }
  if (matrix.scale_layout != ScaleLayout::kLinear) {
    matrix.scale_row_stride = round_up(columns, 4);
    matrix.scale_batch_stride =
        round_up(rows, formats::scale_tile_rows(matrix.scale_layout)) * matrix.scale_row_stride;
    if (scales->numel() != matrix.batches * matrix.scale_batch_stride) {
      refuse(function, "the tiled scales of {} have shape {}, expected {} for each of {} matrices",
             label(role), scales->shape(), matrix.scale_batch_stride, matrix.batches);
    }
    matrix.scales = contiguous(role, kScales).data;
    return;
  }
  if (!grid_of(*scales, leading)) scales = &contiguous(role, kScales);
  const Grid grid = grid_of(*scales, leading).value_or(Grid{});
  // With a stated size, the tensors may be padded beyond it.
  const bool fits = found.has_size ? grid.lines.size >= rows && grid.items.size >= columns
                                   : grid.lines.size == rows && grid.items.size == columns;
  if (!fits || grid.batches.size != matrix.batches) {
    refuse(function, "the scales of {} have shape {}, expected {} for {} of shape {}", label(role),
           scales->shape(),
           ops::shape_of({.batches = matrix.batches, .rows = rows, .columns = columns}), info.name,
           ops::shape_of(matrix));
  }
  matrix.scales = scales->data;
  matrix.scale_batch_stride = grid.batches.size > 1 ? grid.batches.stride : 0;
  matrix.scale_row_stride = grid.lines.stride;
  matrix.scale_column_stride = grid.items.stride;
}

Matrix Call::out(Leading leading, int64_t columns, int64_t batches) {
  if (has(kOut)) {
    if (!entry(kOut).written) refuse(function, "out is an input, expected an output");
    Matrix given = matrix(kOut, leading);
    if (has(kOutGlobalScale)) {
      const PerBatch scale = floats(kOutGlobalScale, kData, std::max(batches, given.batches));
      given.global_scale = const_cast<float*>(scale.values);
      given.global_scale_stride = scale.stride;
    }
    return given;
  }
  const Tensor& x = tensor(kX);
  Matrix matrix{.columns = columns};
  matrix.format = has(kOutFormat) ? format_named(text(kOutFormat))
                                  : float_format(x.dtype).value_or(Format::kBf16);
  ops::check_float({function, "out_dtype"}, matrix.format);
  std::vector<int64_t> sizes(x.sizes.begin(), x.sizes.end());
  sizes.back() = columns;
  const Device device = plans_only_ ? Device{aoti_torch_device_type_meta(), -1} : device_;
  const Tensor& result = result_.emplace(Tensor::empty(sizes, float_dtype(matrix.format), device));
  const Grid grid = grid_of(result, leading).value_or(Grid{});
  matrix.rows = grid.lines.size;
  set_data(matrix, result, grid);
  if (placeholders_) matrix.data = placeholders_->result;
  return matrix;
}

}  // namespace narrowmm::pytorch
