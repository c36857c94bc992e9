// How a layer's second GEMM makes the weighted sum itself. Shared by host and device.
//
// Its tiles then run slab by slab, a slab being a range of columns of all the experts' outputs, so
// that what is being summed stays in L2.
#pragma once

#include <cstdint>

namespace narrowmm {

enum class RowSum : int32_t {
  kNone,
  kAtomic,  // each tile adds its weighted rows to the layer's output, in any order
  kRing,    // rows go to a ring of slabs, and the multiplying warps sum each slab once it is whole
};

// Where an expert's row belongs.
struct alignas(8) RowTarget {
  int32_t token;
  float weight;
};

inline constexpr int kMostSlabs = 64;

struct alignas(32) SlabCounters {
  uint32_t written;  // tiles, counted by each of their warps
  uint32_t drawn;    // jobs of summing
  uint32_t summed;
};

struct SlabSum {
  int32_t slab_tiles = 0;              // channel tiles
  const RowTarget* targets = nullptr;  // kAtomic only; the rest is for kRing

  int32_t slabs = 0;
  int32_t depth = 0;  // slabs in the ring, at least 2
  SlabCounters* counters = nullptr;
  const int32_t* slot_to_row = nullptr;
  const float* slot_weights = nullptr;
  int32_t slots_per_token = 0;  // at most a warp's lanes
  int32_t tokens = 0;
  int32_t job_tokens = 0;
  int32_t jobs = 0;  // for each slab
  void* out = nullptr;
  int64_t out_row_stride_bytes = 0;
};

}  // namespace narrowmm
