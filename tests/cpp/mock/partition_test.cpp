#include "cuda/runtime/device.h"
#include "fixture.h"

namespace narrowmm::cuda {
namespace {

using PartitionTest = MockTest;

Context in_green_context(int sms, int cluster_blocks) {
  return {.backend = Backend::kCuda,
          .stream = mock::stream_in(mock::new_green_context(0, sms, cluster_blocks))};
}

TEST_F(PartitionTest, AStreamHasItsGreenContextsLimitsAndEqualPartsShareACard) {
  mock::state().capturing = true;
  const Card& card = card_of(in_green_context(6, 2));
  EXPECT_EQ(card.sms, 6);
  EXPECT_EQ(card.cluster_blocks, 2);
  EXPECT_NE(card.name, card_of(kH100).name);
  EXPECT_EQ(&card_of(in_green_context(6, 2)), &card);
  EXPECT_EQ(card_of(in_green_context(6, 4)).cluster_blocks, 4);
  EXPECT_EQ(&card_of(in_green_context(114, 8)), &card_of(kH100));
}

TEST_F(PartitionTest, TheDefaultStreamHasTheThreadsGreenContextOnItsOwnDevice) {
  cuCtxSetCurrent(mock::new_green_context(0, 16, 8));
  EXPECT_EQ(card_of(kH100).sms, 16);
  EXPECT_EQ(card_of(on_device(1)).sms, 114);
  cuCtxSetCurrent(nullptr);
  EXPECT_EQ(card_of(kH100).sms, 114);
}

TEST_F(PartitionTest, EveryListedGemmConfigLaunchesWithinTheContext) {
  const auto largest_cluster = [&](const Context& context) {
    launches.clear();
    GemmArgs args = gemm_of(8, 256, 16384);
    for (const std::string& config : gemm_configs(context, args)) {
      args.options.config = config;
      gemm(context, args, {address_at(4), gemm_workspace_bytes(context, args)});
    }
    return std::ranges::max(launches, {}, &mock::Launch::cluster_blocks).cluster_blocks;
  };
  EXPECT_GT(largest_cluster(kH100), 2);
  EXPECT_EQ(largest_cluster(in_green_context(12, 2)), 2);
  EXPECT_EQ(largest_cluster(in_green_context(2, 1)), 1);
}

}  // namespace
}  // namespace narrowmm::cuda
