// The arguments of the kernels that quantise, widen and copy rows. Shared by host and device.
#pragma once

#include "cuda/kernels/common/operands.h"

namespace narrowmm::stages {

inline constexpr int kRowThreads = 256;
inline constexpr int kChunkValues = 16;  // neighbouring values that one thread handles

inline constexpr int kSegmentThreads = 8;
inline constexpr int kMostAlignedThreads = 512;  // in a block of AlignedQuantizer

// The chunks that a quantising thread holds at once.
constexpr int thread_chunks(bool whole_rows) { return whole_rows ? 2 : 1; }

enum class LaunchOrder : int32_t {
  kWaitFirst,
  kReleaseFirst,
  // Nothing that the kernel reads comes from this call, and its predecessor has already waited.
  kWaitLast,
};

// Which rows a kernel works on. At most one of total, per_batch and tiles is set.
struct RowSelection {
  const int32_t* total = nullptr;
  const int32_t* per_batch = nullptr;
  const int32_t* row_batch = nullptr;
  TileTable tiles;
  int32_t token_tile = 0;
};

enum class GlobalScaleKind : int32_t {
  kDecode,
  kEncode,
  kExtent,  // the bits of the matrix's largest finite magnitude
};

// A row is cut into segments, and a team of threads quantises one segment at a time.
struct QuantizeParams {
  Matrix in;
  Matrix out;
  int64_t stored_columns = 0;  // of out; those past in.columns get zeros
  RowSelection live;
  PerBatch global_scale{1};
  GlobalScaleKind global_kind = GlobalScaleKind::kDecode;
  float* row_scales = nullptr;  // takes the global scales that are measured per row
  int32_t team_shift = 0;       // log2 of a team's threads
  int32_t segments = 1;
  // A row whose slots are all negative may be left out.
  const int32_t* slots = nullptr;
  int32_t slots_per_row = 0;
  LaunchOrder order = LaunchOrder::kWaitFirst;
};

struct MatrixPair {
  Matrix in;
  Matrix out;
};

struct DequantizeParams {
  Matrix in;
  Matrix out;  // may be wider than `in`, and then ends in zeros
  RowSelection live;
  bool keep_fp32_scales = false;  // FP32 block scales and global scales are not multiplied in
  float* row_scales = nullptr;    // if not null, takes the FP32 block scales, for each row
  LaunchOrder order = LaunchOrder::kWaitFirst;
};

struct ConvertParams {
  Matrix in;
  Matrix out;
  // 4-bit rows share bytes when `out` is column-major, so even and odd stored rows take turns.
  int32_t row_parity = -1;
};

struct FitsParams {
  Matrix in;
  int32_t* misfit;  // set if some row does not fit
};

}  // namespace narrowmm::stages
