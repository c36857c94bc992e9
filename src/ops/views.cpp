#include "ops/views.h"

#include <array>

#include "core/limits.h"
#include "numerics/addressing.h"
#include "numerics/formats/format_list.h"

namespace narrowmm::ops {
namespace {

using formats::format_info;
using formats::FormatInfo;

int value_bytes(Format format) { return (format_info(format).bits + 7) / 8; }

// The runs of contiguous bytes that row_stride_bytes separates.
struct Lines {
  int64_t count;
  int64_t bytes;
};

Lines lines_of(const Matrix& matrix) {
  const int64_t rows = formats::stored_rows(matrix);
  constexpr int kBlock = formats::kBlockMajorBytes;
  switch (matrix.layout) {
    case Layout::kColumnMajor:
      return {matrix.columns, rows * format_info(matrix.format).bits / 8};
    case Layout::kBlockMajor:
      return {(row_bytes(matrix) + kBlock - 1) / kBlock, rows * kBlock};
    case Layout::kPacked16:
    case Layout::kPacked8:
      return {1, formats::packed_matrix_bytes(matrix)};
    default:
      return {rows, row_bytes(matrix)};
  }
}

void check_layout(Name name, const Matrix& matrix, const FormatInfo& info) {
  const auto [function, argument] = name;
  const Layout layout = matrix.layout;
  const bool known = layout >= Layout::kRowMajor && layout <= Layout::kSparse;
  if (!known || (layout == Layout::kPacked16 && !info.is_packable()) ||
      (layout == Layout::kPacked8 && !info.has_packed8) ||
      (layout == Layout::kSparse && info.has_zero_points)) {
    refuse(function, "{} has the layout {}, which {} cannot take", argument, name_of(layout),
           info.name);
  }
  if (formats::is_packed(layout) && matrix.packed_version != packed::kVersion) {
    refuse(function,
           "{} is packed in layout version {}, expected {}: pack the original weights again, into "
           "the view that packed_view() gives",
           argument, matrix.packed_version, packed::kVersion);
  }
  const int per_byte = info.bits == 4 ? 2 : 1;
  const int multiple = layout == Layout::kSparse ? 8 * per_byte : per_byte;
  if (matrix.columns % multiple != 0) {
    refuse(function, "{} has {} columns, expected a multiple of {} for {} {}", argument,
           matrix.columns, multiple, name_of(layout), info.name);
  }
  const RowMap& map = matrix.row_map;
  if ((map.step != 1 && map.step != 2) || map.first < 0 || map.first >= map.step ||
      (map.shuffle != 0 && map.shuffle != 16 && map.shuffle != 32)) {
    refuse(function,
           "{} has the row map first={}, step={}, shuffle={}, expected a step of 1 or 2, first "
           "below it, and a shuffle of 0, 16 or 32",
           argument, map.first, map.step, map.shuffle);
  }
  const int run = map.shuffle != 0 ? map.shuffle : layout == Layout::kColumnMajor ? per_byte : 1;
  if (formats::stored_rows(matrix) % run != 0) {
    refuse(function, "{} stores {} rows, expected a multiple of {} for its layout", argument,
           formats::stored_rows(matrix), run);
  }
  const int unit = formats::is_packed(layout) ? 16 : value_bytes(matrix.format);
  if (matrix.row_stride_bytes < 0 || matrix.batch_stride_bytes < 0 ||
      (matrix.row_stride_bytes | matrix.batch_stride_bytes) % unit != 0) {
    refuse(function, "{} has strides of {} and {} bytes, expected multiples of {}, not negative",
           argument, matrix.batch_stride_bytes, matrix.row_stride_bytes, unit);
  }
}

void check_scales(Name name, const Matrix& matrix, const FormatInfo& info) {
  const auto [function, argument] = name;
  const int group = formats::group_size(matrix);
  if (info.group_size_varies && !formats::is_group_size(group)) {
    refuse(function, "{} has group_size {}, expected 32, 64 or 128, or 0 for a whole row", argument,
           group);
  }
  const int phases = group == formats::kWholeRow ? 1 : group;
  if (matrix.column_phase < 0 || matrix.column_phase >= phases || matrix.row_phase < 0 ||
      matrix.row_phase >= info.group_rows) {
    refuse(function, "{} has row_phase {} and column_phase {}, expected less than {} and {} for {}",
           argument, matrix.row_phase, matrix.column_phase, info.group_rows, phases, info.name);
  }
  if (matrix.global_scale != nullptr && !info.has_global_scale) {
    refuse(function, "{} has a global scale, but {} takes none", argument, info.name);
  }
  if (matrix.zero_points != nullptr && !info.has_zero_points) {
    refuse(function, "{} has zero points, but {} takes none", argument, info.name);
  }
  if (matrix.scale_row_stride < 0 || matrix.scale_column_stride < 0 ||
      matrix.scale_batch_stride < 0 || matrix.global_scale_stride < 0) {
    refuse(function, "the scales of {} have a negative stride, expected none", argument);
  }
  if (matrix.scale_layout == ScaleLayout::kLinear) return;
  if (matrix.scale_layout != ScaleLayout::k128x4 && matrix.scale_layout != ScaleLayout::k8x4) {
    refuse(function, "{} has an unknown scale layout", argument);
  }
  if (matrix.scale_row_stride % 4 != 0 ||
      matrix.scale_row_stride < formats::scale_columns(matrix)) {
    refuse(function, "{} has tiled scales in rows of {}, expected a multiple of 4 from {} up",
           argument, matrix.scale_row_stride, formats::scale_columns(matrix));
  }
}

Memory strided_memory(const void* data, Lines lines, int64_t stride, int64_t batches,
                      int64_t batch_stride) {
  const int64_t last_line = (batches - 1) * batch_stride + (lines.count - 1) * stride;
  Memory memory = memory_of(data, last_line + lines.bytes);
  if (stride > lines.bytes && (batches == 1 || batch_stride % stride == 0)) {
    memory.width = lines.bytes;
    memory.stride = stride;
  }
  return memory;
}

bool overlap(const Memory& first, const Memory& second) {
  if (first.begin >= second.end || second.begin >= first.end) return false;
  if (first.stride == 0 || first.stride != second.stride) return true;
  // Two sets of columns of one matrix.
  const Memory& low = first.begin < second.begin ? first : second;
  const Memory& high = first.begin < second.begin ? second : first;
  const auto offset = static_cast<int64_t>(high.begin - low.begin) % low.stride;
  return offset < low.width || offset + high.width > low.stride;
}

}  // namespace

const char* name_of(Format format) {
  return formats::is_known(format) ? formats::format_info(format).name : "an unknown format";
}

const char* name_of(Layout layout) {
  constexpr std::array kNames = {"row_major", "column_major", "block_major",
                                 "packed16",  "packed8",      "sparse"};
  const auto index = static_cast<size_t>(layout);
  return index < kNames.size() ? kNames[index] : "an unknown layout";
}

std::string shape_of(const Matrix& matrix) {
  const std::string batches = matrix.batches == 1 ? "" : std::to_string(matrix.batches) + ", ";
  return "[" + batches + std::to_string(matrix.rows) + ", " + std::to_string(matrix.columns) + "]";
}

void check_context(const char* function, const Context& context) {
  if (context.backend != Backend::kCpu && context.backend != Backend::kCuda) {
    refuse(function, "context.backend is {}, expected kCpu or kCuda",
           static_cast<int>(context.backend));
  }
  check_range({function, "max_sms"}, context.max_sms, 0, INT32_MAX);
}

void check_runnable(const char* function, const Context& context) {
  check_context(function, context);
  if (context.backend == Backend::kCuda && context.device < 0) {
    refuse(function, "context.device is {}, expected a CUDA device: the offline one only plans",
           context.device);
  }
}

void check_range(Name name, int64_t value, int64_t least, int64_t most) {
  if (value < least || value > most) {
    refuse(name.function, "{} is {}, expected {} to {}", name.argument, value, least, most);
  }
}

bool is_empty(const Matrix& matrix) {
  return matrix.batches == 0 || matrix.rows == 0 || matrix.columns == 0;
}

bool is_float(Format format) {
  return format == Format::kFp32 || format == Format::kBf16 || format == Format::kFp16;
}

int64_t row_bytes(const Matrix& matrix) {
  return matrix.columns * format_info(matrix.format).bits /
         (matrix.layout == Layout::kSparse ? 16 : 8);
}

void check_view(Name name, const Matrix& matrix) {
  if (!formats::is_known(matrix.format)) {
    refuse(name.function, "{} has the unknown format {}", name.argument,
           static_cast<int>(matrix.format));
  }
  if (matrix.batches < 0 || matrix.rows < 0 || matrix.columns < 0 || matrix.batches > kMaxRows ||
      matrix.rows > kMaxRows || matrix.batches * matrix.rows > kMaxRows ||
      matrix.columns > kMaxColumns) {
    refuse(name.function, "{} has shape {}, expected at most {} rows in all and {} columns",
           name.argument, shape_of(matrix), kMaxRows, kMaxColumns);
  }
  const FormatInfo info = format_info(matrix.format);
  check_layout(name, matrix, info);
  check_scales(name, matrix, info);
}

void check_quantizable(Name name, Format format) {
  if (!format_info(format).has_quantizer) {
    refuse(name.function, "{} is {}, which only holds stored weights; expected {}", name.argument,
           name_of(format), format_info(format).family);
  }
}

void check_row_major(Name name, const Matrix& matrix) {
  check_view(name, matrix);
  if (matrix.layout != Layout::kRowMajor || matrix.row_map.step != 1 ||
      matrix.row_map.shuffle != 0) {
    refuse(name.function, "{} is {}, expected row_major with its rows in order", name.argument,
           matrix.layout == Layout::kRowMajor ? "shuffled" : name_of(matrix.layout));
  }
}

void check_float(Name name, Format format) {
  if (!is_float(format)) {
    refuse(name.function, "{} is {}, expected fp32, bf16 or fp16", name.argument, name_of(format));
  }
}

void check_float_view(Name name, const Matrix& matrix) {
  check_float(name, matrix.format);
  check_row_major(name, matrix);
}

void check_shape(Name name, const Matrix& matrix, int64_t batches, int64_t rows, int64_t columns,
                 const char* why) {
  if (matrix.batches != batches || matrix.rows != rows || matrix.columns != columns) {
    refuse(name.function, "{} has shape {}, expected {}: {}", name.argument, shape_of(matrix),
           shape_of({.batches = batches, .rows = rows, .columns = columns}), why);
  }
}

void check_vector(Name name, const Vector& vector) {
  if (vector.data == nullptr) return;
  check_float(name, vector.format);
  check_pointer(name, vector.data, value_bytes(vector.format));
  if (vector.batch_stride < 0) {
    refuse(name.function, "{} has the stride {}, expected 0 or more", name.argument,
           vector.batch_stride);
  }
}

void check_pointer(Name name, const void* pointer, int alignment_bytes) {
  const uintptr_t excess = reinterpret_cast<uintptr_t>(pointer) % alignment_bytes;
  if (pointer == nullptr || excess != 0) {
    refuse(name.function, "{} is at {}, expected memory aligned to {} bytes", name.argument,
           pointer == nullptr ? "a null address"
                              : fmt::format("an address that is {} past a multiple", excess),
           alignment_bytes);
  }
}

void check_readable(Name name, const Matrix& matrix) {
  if (is_empty(matrix)) return;
  const bool packed = formats::is_packed(matrix.layout);
  check_pointer(name, matrix.data, packed ? 16 : value_bytes(matrix.format));
  const FormatInfo info = format_info(matrix.format);
  if (info.has_scales() && !packed) {
    if (matrix.scales == nullptr) {
      refuse(name.function, "{} has no scales, expected some for {}", name.argument, info.name);
    }
    check_pointer(name, matrix.scales, info.scale_bytes);
    if (info.has_zero_points && matrix.zero_points == nullptr) {
      refuse(name.function, "{} has no zero points, expected some for {}", name.argument,
             info.name);
    }
  }
  if (matrix.layout == Layout::kSparse && matrix.metadata == nullptr) {
    refuse(name.function, "{} has no metadata, expected some for sparse weights", name.argument);
  }
}

void check_writable(Name name, const Matrix& matrix) {
  check_readable(name, matrix);
  if (is_empty(matrix)) return;
  const Lines lines = lines_of(matrix);
  if ((lines.count > 1 && matrix.row_stride_bytes < lines.bytes) ||
      (matrix.batches > 1 && matrix.batch_stride_bytes < lines.bytes)) {
    refuse(name.function,
           "{} overlaps itself: its strides are {} and {} bytes, expected at least {}",
           name.argument, matrix.batch_stride_bytes, matrix.row_stride_bytes, lines.bytes);
  }
}

void check_workspace_size(const char* function, Workspace workspace, int64_t needed_bytes) {
  const int64_t bytes = workspace.data == nullptr ? 0 : workspace.bytes;
  if (bytes < needed_bytes) {
    refuse(function, "workspace has {} bytes, expected at least {}", bytes, needed_bytes);
  }
}

Memory memory_of(const Matrix& matrix) {
  if (is_empty(matrix)) return {};
  return strided_memory(matrix.data, lines_of(matrix), matrix.row_stride_bytes, matrix.batches,
                        matrix.batch_stride_bytes);
}

std::array<Memory, 3> side_memory_of(const Matrix& matrix) {
  const FormatInfo info = format_info(matrix.format);
  const auto like_scales = [&](const void* data, int64_t bytes) {
    if (bytes == 0 || formats::is_packed(matrix.layout)) return Memory{};
    int64_t rows = formats::scale_rows(matrix);
    int64_t width = (formats::scale_columns(matrix) - 1) * matrix.scale_column_stride + 1;
    if (matrix.scale_layout != ScaleLayout::kLinear) {
      const int tile = formats::scale_tile_rows(matrix.scale_layout);
      rows = (rows + tile - 1) / tile * tile;
      width = matrix.scale_row_stride;
    }
    return strided_memory(data, {rows, width * bytes}, matrix.scale_row_stride * bytes,
                          matrix.batches, matrix.scale_batch_stride * bytes);
  };
  const int64_t metadata_bytes =
      matrix.batches * formats::stored_rows(matrix) * matrix.columns / (info.bits == 4 ? 16 : 8);
  return {like_scales(matrix.scales, info.scale_bytes), like_scales(matrix.zero_points, 1),
          memory_of(matrix.metadata, metadata_bytes)};
}

Memory memory_of(const void* data, int64_t bytes) {
  if (data == nullptr || bytes <= 0) return {};
  const auto begin = reinterpret_cast<uintptr_t>(data);
  return {begin, begin + bytes};
}

Memory memory_of(const Vector& vector, int64_t batches, int64_t length) {
  if (vector.data == nullptr) return {};
  const int bytes = value_bytes(vector.format);
  return strided_memory(vector.data, {batches, length * bytes}, vector.batch_stride * bytes, 1, 0);
}

void check_apart(Name written, const Memory& memory, const char* other, const Memory& others) {
  if (overlap(memory, others)) {
    refuse(written.function, "{} overlaps {}, expected memory of its own", written.argument, other);
  }
}

}  // namespace narrowmm::ops
