// The real planner and tuner, on a clock that the test sets.
#include <thread>

#include "fixture.h"
#include "narrowmm/moe.h"
#include "narrowmm/quantize.h"
#include "narrowmm/system.h"
#include "support/temporary_folder.h"
#include "tuning/backend.h"
#include "tuning/winners.h"

namespace narrowmm {
namespace {

const Workspace kWorkspace{address_at(99), 1 << 30};

class Tuner : public MockTest {
 protected:
  // What tells a call's config: its last kernel and that kernel's shape.
  static auto signature(const mock::Launch& launch) {
    return std::tuple(launch.kernel, launch.shared_bytes, launch.cluster_blocks);
  }

  auto launched(GemmArgs args, const std::string& config = "") {
    args.options.config = config;
    gemm(kH100, args, kWorkspace);
    return signature(launches.back());
  }

  // Makes one config take `time`, and every other launch 10 microseconds.
  std::string favour_last_config(const GemmArgs& args, double time) {
    const std::string config = gemm_configs(kH100, args).back();
    mock::state().microseconds = [time, fast = launched(args, config)](const mock::Launch& launch) {
      return signature(launch) == fast ? time : 10.0;
    };
    return config;
  }

  static TuningResult tune(const GemmArgs& args) {
    const TuningScope scope;
    gemm(kH100, args, kWorkspace);
    return scope.results().at(0);
  }
};

TEST_F(Tuner, TheFastestConfigServesItsBucketFromTheFile) {
  const TemporaryFolder folder;
  use_tuning_file(folder.path() + "/tuning.json");
  const auto other_bucket = launched(gemm_of(33));
  const std::string fastest = favour_last_config(gemm_of(32), 5);
  EXPECT_THAT(tune(gemm_of(32)),
              testing::FieldsAre(testing::HasSubstr("rows<=32"), fastest, 5, 10));
  EXPECT_EQ(mock::state().live_allocations, 0);

  use_tuning_file(tuning_file());
  EXPECT_EQ(launched(gemm_of(29)), launched(gemm_of(29), fastest));
  EXPECT_EQ(launched(gemm_of(33)), other_bucket);
  launches.clear();
  EXPECT_EQ(tune(gemm_of(30)).config, fastest);
  EXPECT_EQ(launches.size(), 1);
}

TEST_F(Tuner, NoiseDoesNotUnseatTheDefault) {
  favour_last_config(gemm_of(8), 9.9);
  EXPECT_EQ(tune(gemm_of(8)).config, gemm_configs(kH100, gemm_of(8)).front());
}

TEST_F(Tuner, BatchInvariantCallsAndBadWinnersGetTheDefault) {
  GemmArgs invariant = gemm_of(8);
  invariant.options.batch_invariant = true;
  const auto usual = launched(gemm_of(8));
  const auto usual_invariant = launched(invariant);
  favour_last_config(gemm_of(8), 5);
  TuningResult result = tune(gemm_of(8));
  EXPECT_NE(launched(gemm_of(8)), usual);
  EXPECT_EQ(launched(invariant), usual_invariant);

  for (const char* bad : {"nonsense", "t256w4s2c4d16b4k8", "cublaslt"}) {
    result.config = bad;
    tuning::keep_winner("Mock H100", result);
    prepare_gemm(kH100, gemm_of(8));
    EXPECT_EQ(launched(gemm_of(8)), usual);
  }
}

TEST_F(Tuner, AnEpochEndsWhenTheWinnersChange) {
  const uint64_t first = tuning::epoch().value();
  launched(gemm_of(8));
  EXPECT_EQ(tuning::epoch(), first);
  tune(gemm_of(8));
  const uint64_t tuned = tuning::epoch().value();
  EXPECT_GT(tuned, first);
  use_tuning_file("");
  EXPECT_GT(tuning::epoch(), tuned);
  const TuningScope scope;
  EXPECT_EQ(tuning::epoch(), std::nullopt);
}

TEST_F(Tuner, NothingTunesOnOtherThreadsOrUnderCapture) {
  const TuningScope scope;
  std::jthread([] { gemm(kH100, gemm_of(8), kWorkspace); }).join();
  mock::state().capturing = true;
  gemm(kH100, gemm_of(8), kWorkspace);
  EXPECT_EQ(launches.size(), 2);
  EXPECT_FALSE(tuning::has_winners());
}

TEST_F(Tuner, AnExceptionFromProgressAbandonsTheSearch) {
  const TuningScope scope([](const TuningProgress& now) {
    if (now.done == 2) throw std::runtime_error("stop");
  });
  EXPECT_THAT([] { gemm(kH100, gemm_of(8), kWorkspace); }, fails_with<std::runtime_error>("stop"));
  EXPECT_FALSE(tuning::has_winners());
  EXPECT_EQ(mock::state().live_allocations, 0);
}

TEST_F(Tuner, TwoThreadsShareOneSearch) {
  std::atomic<int> searches = 0;
  const auto work = [&] {
    const TuningScope scope([&](const TuningProgress& now) { searches += now.done == 0 ? 1 : 0; });
    gemm(kH100, gemm_of(4), kWorkspace);
    EXPECT_EQ(scope.results().size(), 1);
  };
  std::jthread other(work);
  work();
  other.join();
  EXPECT_EQ(searches, 1);
}

TEST_F(Tuner, AWarmUpCompilesALayersWinner) {
  const Matrix x = view_at(1, Format::kFp16, 1, 3, 256);
  const MoeArgs args{.x = x,
                     .routing = {.top_k = 2},
                     .logits = view_at(2, Format::kFp32, 1, 3, 4),
                     .placement = {4, 4},
                     .gate = {view_at(3, Format::kFp16, 4, 128, 256)},
                     .up = {view_at(4, Format::kFp16, 4, 128, 256)},
                     .down = {view_at(5, Format::kFp16, 4, 256, 128)},
                     .out = x};
  moe(kH100, args, kWorkspace);
  const auto usual = signature(launches.at(1));
  tuning::keep_winner("Mock H100", {"moe tokens<=3 experts=4/4 top_k=2 hidden=256 intermediate=128 "
                                    "x=fp16 w=fp16 gated",
                                    moe_configs(kH100, args).back()});
  prepare_moe(kH100, args);
  const int64_t loaded = kernel_counts().loaded;
  launches.clear();
  moe(kH100, args, kWorkspace);
  EXPECT_NE(signature(launches.at(1)), usual);
  EXPECT_EQ(kernel_counts().loaded, loaded);
}

}  // namespace
}  // namespace narrowmm
