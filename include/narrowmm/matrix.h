// Views of the caller's memory. A view owns nothing. This header also compiles as device code.
#pragma once

#include <cstdint>

namespace narrowmm {

enum class Format : int32_t {
  kFp32,
  kBf16,
  kFp16,
  kFp8,       // E4M3; global scale
  kFp8Row,    // E4M3; an FP32 scale per row
  kFp8Group,  // E4M3; an FP32 scale per 1 x 128
  kFp8Block,  // E4M3; an FP32 scale per 128 x 128
  kMxfp8,     // E4M3; an E8M0 scale per 1 x 32
  kMxfp4,     // E2M1; an E8M0 scale per 1 x 32
  kNvfp4,     // E2M1; an E4M3 scale per 1 x 16; global scale
  kInt4,      // two's complement; a BF16 scale per 1 x group_size
  kInt4Fp16,  // the same with FP16 scales
  kInt4Fp32,  // and with FP32 scales
  kInt4Zp,    // those three with a zero point, from -8 to 7, for each scale
  kInt4ZpFp16,
  kInt4ZpFp32,
  kFp8Block64,  // kFp8Block with blocks of 64 x 64
  kFp8Block32,  // and of 32 x 32
  kInt8,        // two's complement; an FP32 scale per 1 x group_size
};

enum class Layout : int32_t {
  kRowMajor,     // K-major; element 2i of a 4-bit row is the low nibble of byte i
  kColumnMajor,  // MN-major; row_stride_bytes separates columns
  kBlockMajor,   // [row bytes / 128, stored rows, 128 bytes]; row_stride_bytes separates blocks
  kPacked16,     // private, from pack(): 4-bit codes and scales for 16-bit arithmetic
  kPacked8,      // private, from pack(): the same for FP8 arithmetic
  kSparse,       // 2:4 (pairwise 4:8 in 4 bits); row-major rows of columns / 2 kept values, and
                 // `metadata`
};

enum class ScaleLayout : int32_t { kLinear, k128x4, k8x4 };

// Where row n of a view is stored: at first + n * step, then shuffled within runs of `shuffle` rows
// (0, 16 or 32). Gate and up can so be two views of one interleaved, shuffled matrix.
struct RowMap {
  int32_t first = 0;  // below step
  int32_t step = 1;   // 1 or 2
  int32_t shuffle = 0;
};

// `batches` matrices of [rows, columns]. Scale blocks run along the columns.
// Value = (code - zero point) * block scale * global scale.
struct Matrix {
  Format format = Format::kBf16;
  Layout layout = Layout::kRowMajor;
  int64_t batches = 1;
  int64_t rows = 0;
  int64_t columns = 0;

  void* data = nullptr;
  int64_t row_stride_bytes = 0;
  int64_t batch_stride_bytes = 0;
  RowMap row_map;  // scales follow it too, unless their blocks span rows

  // Strides count scales. The tiled layouts ignore the column stride, and take as row stride the
  // stored scales per row, a multiple of 4.
  void* scales = nullptr;
  ScaleLayout scale_layout = ScaleLayout::kLinear;
  int64_t scale_column_stride = 1;
  int64_t scale_row_stride = 0;
  int64_t scale_batch_stride = 0;
  int32_t group_size = 32;  // INT4 and INT8 only: 32, 64, 128, or 0 for a whole row

  // A shard may start inside a scale block: element (r, c) takes the scale of
  // (r + row_phase, c + column_phase).
  int32_t row_phase = 0;
  int32_t column_phase = 0;

  float* global_scale = nullptr;    // null means 1
  int64_t global_scale_stride = 1;  // between batches; 0 shares one value

  uint8_t* metadata =
      nullptr;  // kSparse only: contiguous [batches, rows, columns / 8 (16 in 4 bits)]

  // One for each scale, in the scales' layout and with their strides, if the format has them. One
  // outside the range of the codes makes its block NaN.
  int8_t* zero_points = nullptr;

  // Set by packed_view(). Keep it with packed bytes: another layout's are then refused.
  int32_t packed_version = 0;
};

// One FP32, BF16 or FP16 value per row of each batch. Absent if `data` is null.
struct Vector {
  const void* data = nullptr;
  Format format = Format::kFp32;
  int64_t batch_stride = 0;  // in values; 0 shares one vector
};

// One number per batch: values[batch * stride] on the device, or `value` if `values` is null.
struct PerBatch {
  float value = 1;
  const float* values = nullptr;
  int64_t stride = 1;
};

}  // namespace narrowmm
