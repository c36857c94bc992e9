// The cuBLASLt algorithms that NVIDIA's release notes list as giving wrong results. Both defects
// are in algorithm 66, from cuBLAS 12.6.3 on:
//
//   6580689  a split of K loses its tail if K / splits rounds down to whole stages; until 13.8.0.
//   6862950  on Hopper under an MPS share, clusters of 4 or more blocks leave output unwritten.
#pragma once

#include <cublasLt.h>

#include <cstdint>

#include "cuda/runtime/device.h"

namespace narrowmm::cuda {

// What cuBLASLt tells of an algorithm.
struct LtConfig {
  int32_t id = 0;
  int32_t splits = 1;
  int32_t stages = CUBLASLT_MATMUL_STAGES_UNDEFINED;
  uint16_t cluster = CUBLASLT_CLUSTER_SHAPE_AUTO;
};

// Largest first.
inline constexpr uint16_t kSmallClusters[] = {
    CUBLASLT_CLUSTER_SHAPE_2x1x1, CUBLASLT_CLUSTER_SHAPE_1x2x1, CUBLASLT_CLUSTER_SHAPE_1x1x1};

class LtDefects {
 public:
  // `version` is as cublasLtGetVersion() gives it, and `card` is the stream's part of `device`.
  LtDefects(size_t version, const Device& device, const Card& card);

  bool loses_tail(const LtConfig& config, int64_t k) const;
  // Also if the stream's context cannot launch it, which cuBLASLt does not look at.
  bool has_unsafe_cluster(const LtConfig& config) const;
  // Whether any 16-bit algorithm could have either.
  bool can_strike(int64_t k) const;

 private:
  bool splits_are_unsafe_;
  int safe_cluster_blocks_;  // 0 for any
};

}  // namespace narrowmm::cuda
