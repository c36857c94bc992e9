#include "cuda/blas/lt_defects.h"

#include <algorithm>

namespace narrowmm::cuda {
namespace {

constexpr int32_t kDefectiveId = 66;
constexpr size_t kFirstDefectiveVersion = 120603;
constexpr size_t kFirstVersionWithSafeSplits = 130800;
constexpr int kHopperCapability = 90;

// Every stage size is a multiple of 8, which so stands for those that are not named here.
int64_t stage_size(int32_t stages) {
  const int32_t doublings = stages - CUBLASLT_MATMUL_STAGES_8xAUTO;
  return doublings >= 0 && stages <= CUBLASLT_MATMUL_STAGES_256xAUTO ? 8 << doublings : 8;
}

int safe_cluster_blocks(size_t version, const Device& device, const Card& card) {
  if (card.cluster_blocks < device.card.cluster_blocks) return std::min(card.cluster_blocks, 2);
  // The daemon can set a client's share, so the client cannot tell that it has all SMs.
  const bool is_struck =
      device.under_mps && card.capability == kHopperCapability && version >= kFirstDefectiveVersion;
  return is_struck ? 2 : 0;
}

}  // namespace

LtDefects::LtDefects(size_t version, const Device& device, const Card& card)
    : splits_are_unsafe_(card.capability >= kHopperCapability &&
                         version >= kFirstDefectiveVersion &&
                         version < kFirstVersionWithSafeSplits),
      safe_cluster_blocks_(safe_cluster_blocks(version, device, card)) {}

bool LtDefects::loses_tail(const LtConfig& config, int64_t k) const {
  return splits_are_unsafe_ && config.id == kDefectiveId && config.splits > 1 &&
         k % config.splits != 0 && k / config.splits % stage_size(config.stages) == 0;
}

bool LtDefects::has_unsafe_cluster(const LtConfig& config) const {
  if (safe_cluster_blocks_ == 0 || config.cluster == CUBLASLT_CLUSTER_SHAPE_1x1x1) return false;
  // Algorithms from before Hopper have no clusters, and leave the shape unset.
  if (config.cluster == CUBLASLT_CLUSTER_SHAPE_AUTO) return config.id == kDefectiveId;
  return safe_cluster_blocks_ == 1 || std::ranges::count(kSmallClusters, config.cluster) == 0;
}

bool LtDefects::can_strike(int64_t k) const {
  LtConfig config{.id = kDefectiveId, .splits = 2, .stages = CUBLASLT_MATMUL_STAGES_64xAUTO};
  for (; config.splits <= k / stage_size(config.stages); ++config.splits) {
    if (loses_tail(config, k)) return true;
  }
  return safe_cluster_blocks_ != 0;
}

}  // namespace narrowmm::cuda
