// Sums and maxima over a warp or a block. Blocks are one-dimensional and made of whole warps.
#pragma once

#include "numerics/arithmetic.h"

namespace narrowmm::stages {

inline constexpr int kWarpLanes = 32;
inline constexpr unsigned kAllLanes = 0xffffffffu;

inline int lane_index() { return threadIdx.x % kWarpLanes; }
inline int warp_index() { return threadIdx.x / kWarpLanes; }
inline int block_warps() { return blockDim.x / kWarpLanes; }
inline unsigned earlier_lanes() { return (1u << lane_index()) - 1; }

inline int64_t grid_thread() { return int64_t{blockIdx.x} * blockDim.x + threadIdx.x; }
inline int64_t grid_threads() { return int64_t{gridDim.x} * blockDim.x; }

using formats::at_least;
using formats::at_most;

template <class T>
constexpr T clamped(T value, T low, T high) {
  return at_least(at_most(value, high), low);
}

// The largest value in each aligned run of `lanes` lanes, a power of two.
inline uint32_t max_over_lanes(uint32_t value, int lanes) {
  if (lanes == kWarpLanes) return __reduce_max_sync(kAllLanes, value);
#pragma unroll
  for (int distance = 1; distance < kWarpLanes; distance *= 2) {
    if (distance < lanes) value = at_least(value, __shfl_xor_sync(kAllLanes, value, distance));
  }
  return value;
}

// The same for runs of up to the whole block. Every thread of the block must call this.
inline uint32_t max_over_threads(uint32_t value, int threads) {
  __shared__ uint32_t warp_maxima[kWarpLanes];
  value = max_over_lanes(value, at_most(threads, kWarpLanes));
  if (threads <= kWarpLanes) return value;
  __syncthreads();
  if (lane_index() == 0) warp_maxima[warp_index()] = value;
  __syncthreads();
  const int last = threads / kWarpLanes - 1;
  return __reduce_max_sync(kAllLanes, warp_maxima[(warp_index() & ~last) | (lane_index() & last)]);
}

// The same for the whole block, of any number of warps.
inline uint32_t max_over_block(uint32_t value) {
  __shared__ uint32_t warp_maxima[kWarpLanes];
  __syncthreads();
  value = __reduce_max_sync(kAllLanes, value);
  if (lane_index() == 0) warp_maxima[warp_index()] = value;
  __syncthreads();
  return __reduce_max_sync(kAllLanes, lane_index() < block_warps() ? warp_maxima[lane_index()] : 0);
}

// The sum over this lane and the earlier ones.
template <class T>
T sum_through_lane(T sum) {
#pragma unroll
  for (int distance = 1; distance < kWarpLanes; distance *= 2) {
    const T other = __shfl_up_sync(kAllLanes, sum, distance);
    if (lane_index() >= distance) sum += other;
  }
  return sum;
}

struct Scan {
  int64_t before;  // the sum over earlier threads
  int64_t total;
};

// Every thread of the block must call this, with a barrier between two calls.
inline Scan block_scan(int64_t value) {
  __shared__ int64_t warp_totals[kWarpLanes];
  const int64_t sum = sum_through_lane(value);
  if (lane_index() == kWarpLanes - 1) warp_totals[warp_index()] = sum;
  __syncthreads();
  Scan scan{sum - value, 0};
#pragma unroll 4
  for (int warp = 0; warp < block_warps(); ++warp) {
    if (warp < warp_index()) scan.before += warp_totals[warp];
    scan.total += warp_totals[warp];
  }
  return scan;
}

}  // namespace narrowmm::stages
