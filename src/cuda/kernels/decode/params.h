// The arguments of the decode kernels, and the sizes that host and device must agree on.
//
//   slot     one choice of one token
//   group    up to kGroupSlots slots of one expert, which share one pass over its weights
//   vector   what a slot multiplies: its token in the first kernel, its intermediate in the second
//   tile     8 rows of one of a group's matrices
//   unit     the columns of a tile that a warp loads and multiplies in one step
//   window   the tiles that a block works on between two barriers
#pragma once

#include "cuda/kernels/route/dispatch_params.h"
#include "narrowmm/activation.h"
#include "numerics/formats/format_list.h"

namespace narrowmm::stages::decode {

inline constexpr int kMostTokens = 8;
inline constexpr int kMostSlots = 128;
inline constexpr int kMostSize = 32760;  // of H and I, under which every Divisor here is exact
inline constexpr int kGroupSlots = 4;
inline constexpr int kTileRows = 8;
inline constexpr int kWindowTiles = 64;
inline constexpr int kTileSumBytes = kTileRows * kGroupSlots * 4;
inline constexpr int kSpanColumns = 256;  // vectors are padded to spans, and scaled span by span
inline constexpr int kSpanBytes = 2 * kSpanColumns;
inline constexpr int kTableBytes = 3072;  // static shared memory

// Divides with one multiply. Exact while number * value is below 2^31.
struct Divisor {
  static constexpr Divisor of(int32_t value) {
    return {value, ((1U << 31) - 1) / static_cast<uint32_t>(value) + 1};
  }
#ifdef __CUDA_ARCH__
  int divide(int number) const { return __umulhi(2 * number, magic); }
#endif

  int32_t value = 1;
  uint32_t magic = 1U << 31;
};

constexpr int unit_columns(Format format) {
  return formats::format_info(format).bits == 16 ? 128 : 256;
}

// Codes, then scales, in whole lines of shared memory.
constexpr int unit_bytes(Format format) {
  const formats::FormatInfo info = formats::format_info(format);
  const int scale_bytes = info.packed_scale_bytes != 0 ? 4 * kTileRows * info.packed_scale_bytes
                          : info.group_size == formats::kWholeRow ? 0
                                                                  : 8 * kTileRows;
  return kTileRows * unit_columns(format) * info.bits / 8 + (scale_bytes + 127) / 128 * 128;
}

// Dynamic shared memory is [ each warp's ring | sums | row factors | vectors | their scales |
// totals ].
constexpr int sums_offset(Format format, int warps, int depth) {
  return warps * depth * unit_bytes(format);
}
constexpr int factors_offset(Format format, int warps, int depth) {
  return sums_offset(format, warps, depth) + (kWindowTiles + warps) * kTileSumBytes;
}
constexpr int vectors_offset(Format format, int warps, int depth) {
  return factors_offset(format, warps, depth) + kWindowTiles * kTileRows * 8;
}

struct Operand {
  Matrix matrix;
  Vector bias;
  Vector channel_scale;
};

struct Params {
  SlotSource source;
  Divisor experts;
  Divisor slots_per_token;
  Divisor group_slots;  // fewer than kGroupSlots if their vectors would not fit
  Divisor blocks;
  Divisor octets;           // runs of kTileRows rows in one matrix
  Divisor block_octets[2];  // second kernel: what most blocks take of them, and one more
  Divisor steps;            // units in a tile
  Divisor spans;            // in a vector
  int32_t columns = 0;
  int32_t places = 0;         // vectors that shared memory holds
  int32_t scales_offset = 0;  // in shared memory
  int32_t totals_offset = 0;
  bool holds_all_tokens = false;  // first kernel: token t has place t, whichever slots use it
  bool scale_on_input = false;

  const void* vectors = nullptr;
  int64_t vector_stride_bytes = 0;
  void* out = nullptr;  // of the first kernel: the second's vectors, sorted by expert
  int64_t out_stride_bytes = 0;
  int32_t out_columns = 0;
  Format out_format = Format::kBf16;
  Activation activation;
  PerBatch output_scale;
  float routed_scale = 1;
  int64_t exponents_offset = 0;  // of packed weights
  Operand weights[2];            // gate and up, or one matrix
};

inline constexpr int kRouterWarps = 16;

struct LogitsParams {
  Matrix x;
  Matrix weights;
  Vector bias;
  Matrix logits;
  int32_t row_warps = 1;  // that share an expert's row; a power of two
};

}  // namespace narrowmm::stages::decode
