#include "cuda/blas/lt_defects.h"

#include <gtest/gtest.h>

namespace narrowmm::cuda {
namespace {

constexpr size_t kVersion = 130101;

LtDefects defects_on(const Device& device, size_t version = kVersion) {
  return {version, device, device.card};
}

LtConfig in_clusters(int32_t id, uint16_t cluster) { return {.id = id, .cluster = cluster}; }

TEST(LtDefects, ASplitLosesKsTailOnlyUnderNvidiasCondition) {
  const LtConfig nine{.id = 66, .splits = 9, .stages = CUBLASLT_MATMUL_STAGES_64xAUTO};
  const LtDefects hopper = defects_on({});
  EXPECT_TRUE(hopper.loses_tail(nine, 9 * 128 + 8));
  EXPECT_FALSE(hopper.loses_tail(nine, 9 * 128));
  EXPECT_FALSE(hopper.loses_tail(nine, 9 * 96 + 8));
  EXPECT_TRUE(hopper.loses_tail({.id = 66, .splits = 9}, 9 * 96 + 8)) << "its stages are unknown";
  EXPECT_FALSE(hopper.loses_tail({.id = 21, .splits = 9}, 9 * 128 + 8));
  EXPECT_TRUE(defects_on({}, 130700).loses_tail(nine, 9 * 128 + 8));
  EXPECT_FALSE(defects_on({}, 130800).loses_tail(nine, 9 * 128 + 8));
  EXPECT_FALSE(defects_on({.card = {.capability = 89}}).loses_tail(nine, 9 * 128 + 8));
  EXPECT_TRUE(hopper.can_strike(9 * 128 + 8));
  EXPECT_FALSE(hopper.can_strike(4096));
}

TEST(LtDefects, ClustersHaveAtMostTwoBlocksUnderMps) {
  const LtDefects shared = defects_on({.under_mps = true}, 130801);
  for (const uint16_t cluster : {CUBLASLT_CLUSTER_SHAPE_AUTO, CUBLASLT_CLUSTER_SHAPE_2x2x1,
                                 CUBLASLT_CLUSTER_SHAPE_4x1x1, CUBLASLT_CLUSTER_SHAPE_1x8x1}) {
    EXPECT_TRUE(shared.has_unsafe_cluster(in_clusters(66, cluster)));
    EXPECT_FALSE(defects_on({}).has_unsafe_cluster(in_clusters(66, cluster)));
  }
  for (const uint16_t cluster : kSmallClusters) {
    EXPECT_FALSE(shared.has_unsafe_cluster(in_clusters(66, cluster)));
  }
  EXPECT_FALSE(shared.has_unsafe_cluster(in_clusters(21, CUBLASLT_CLUSTER_SHAPE_AUTO)));
  EXPECT_TRUE(shared.can_strike(4096));
}

TEST(LtDefects, ClustersFitTheStreamsContext) {
  const LtDefects lone(kVersion, {}, {.cluster_blocks = 1});
  EXPECT_TRUE(lone.has_unsafe_cluster(in_clusters(41, CUBLASLT_CLUSTER_SHAPE_2x1x1)));
  EXPECT_FALSE(lone.has_unsafe_cluster(in_clusters(41, CUBLASLT_CLUSTER_SHAPE_1x1x1)));
}

}  // namespace
}  // namespace narrowmm::cuda
