// The arguments of restride_kernel. Shared by host and device.
#pragma once

#include <cstdint>

namespace narrowmm::stages {

inline constexpr int kRestrideThreads = 256;

// Strides count values. The copy's lines are contiguous, and padded with ones to `to_line_stride`.
struct RestrideParams {
  const float* from;
  int64_t line_stride;
  int64_t item_stride;
  int32_t lines;
  int32_t items;
  float* to;
  int32_t to_line_stride;
};

}  // namespace narrowmm::stages
