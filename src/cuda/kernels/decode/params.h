// The arguments of the decode kernels, and the sizes that host and device must agree on.
//
//   slot     one choice of one token
//   group    slots of one expert, which share one pass over its weights
//   member   a group's slot. Member m belongs to token m or m + kGroupSlots, and may be absent.
//   position a slot's number in the order of the groups
//   vector   what a slot multiplies: its token in the first kernel, its intermediate in the second
//   tile     8 rows of one of a group's matrices
//   unit     the columns of a tile that a warp loads and multiplies in one step
//   window   the groups whose vectors a block holds at one time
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
  const int most_scales = unit_columns(format) / (info.group_size_varies ? 32 : info.group_size);
  const int scale_bytes =
      kTileRows * (most_scales * info.scale_bytes + (info.has_zero_points ? 4 : 0));
  return kTileRows * unit_columns(format) * info.bits / 8 + (scale_bytes + 127) / 128 * 128;
}

// Dynamic shared memory is [ each warp's ring | vectors | their scales | the kernel's own part ].
constexpr int ring_bytes(Format format, int warps, int depth) {
  return warps * depth * unit_bytes(format);
}
// Routing borrows it first; see choices.cuh.
constexpr int64_t routing_bytes(int64_t tokens, int64_t experts) {
  return (8 * tokens + 4) * experts + kMostTokens;
}
// The first kernel's own part: two sums for each thread.
constexpr int pieces_bytes(int warps) { return warps * 32 * 8; }
// The second's is a record for each place: two words for each member, and for each row.
constexpr int record_bytes(int octets) { return 8 * (kGroupSlots + octets * kTileRows); }

struct Operand {
  Matrix matrix;
  Vector bias;
  Vector channel_scale;
};

// What both kernels take.
struct Params {
  SlotSource source;
  Divisor experts;
  Divisor slots_per_token;
  Divisor blocks;
  Divisor octets;  // runs of kTileRows rows in one matrix
  Divisor steps;   // units in a tile
  Divisor spans;   // in a vector
  int32_t columns = 0;
  int32_t places = 0;         // vectors that shared memory holds
  int32_t scales_offset = 0;  // in shared memory
  int32_t own_offset = 0;
  bool scale_on_input = false;
  bool one_token = false;

  const void* vectors = nullptr;
  int64_t vector_stride_bytes = 0;
  void* out = nullptr;  // of the first kernel: the second's vectors, by position
  int64_t out_stride_bytes = 0;
  Format out_format = Format::kBf16;
  PerBatch output_scale;
  int64_t exponents_offset = 0;  // of packed weights
};

// The down weights of the groups, in order, as pieces that a warp brings to L2.
struct NextWeights {
  const void* weights = nullptr;  // null for none
  int64_t batch_stride_bytes = 0;
  Divisor pieces;  // in an expert
  int32_t piece_bytes = 0;
  int32_t first_piece = 0;  // after those that the second kernel's rings hold
};

struct GateUpParams {
  Params common;
  int32_t release_units = 0;  // that a warp has left to load when the second kernel may start
  Operand weights[2];         // gate and up, or one matrix
  Activation activation;
  NextWeights next;
};

struct DownParams {
  Params common;
  Divisor octet_warps;  // that share an octet's units
  Divisor block_rows;   // the most that a block takes
  int32_t out_columns = 0;
  float routed_scale = 1;
  Operand weights;
};

inline constexpr int kRouterWarps = 16;
inline constexpr int kLogitLaneColumns = 8;

struct LogitsParams {
  Matrix x;
  Matrix weights;
  Vector bias;
  Matrix logits;
  int32_t row_warps = 1;        // that share an expert's row; a power of two
  bool releases_first = false;  // the next kernel reads nothing before its own wait
};

}  // namespace narrowmm::stages::decode
