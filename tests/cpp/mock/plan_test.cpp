#include "cuda/runtime/plan.h"

#include <cstring>
#include <thread>

#include "core/interrupt.h"
#include "fixture.h"
#include "narrowmm/system.h"
#include "support/temporary_folder.h"

namespace narrowmm::cuda {
namespace {

using PlanTest = MockTest;
using testing::ElementsAre;
using testing::HasSubstr;

Plan plan_of(const Context& context, const std::string& kernel, const LaunchShape& shape = {}) {
  Plan plan(context);
  plan.add({"header", kernel}, shape, 7);
  return plan;
}

CUcontext current_context() {
  CUcontext context = nullptr;
  cuCtxGetCurrent(&context);
  return context;
}

TEST_F(PlanTest, LaunchesInOrderWithShapesAndParameters) {
  int stream = 0;
  Plan plan({.backend = Backend::kCuda, .stream = &stream});
  plan.add({"header", "first"},
           {.blocks = 6, .threads = 384, .shared_bytes = 200000, .cluster_blocks = 2}, 11);
  plan.add({"header", "empty"}, {.blocks = 0}, 12);
  plan.add({"header", "second"}, {}, 13);
  plan.run();
  using testing::_;
  EXPECT_THAT(launches,
              ElementsAre(testing::FieldsAre("first", _, &stream, 6, 384, 200000, 2, true, 11),
                          testing::FieldsAre("second", _, &stream, 1, 128, 0, 1, true, 13)));
  EXPECT_THAT(mock::last_flags(), testing::AllOf(HasSubstr("sm_90a"), HasSubstr("HOPPER=1")));
}

TEST_F(PlanTest, KeepsTheParametersOfManyLaunchesAlsoInACopy) {
  constexpr int kLaunches = 40;
  Plan plan(kH100);
  for (int i = 0; i < kLaunches; i += 2) {
    plan.add({"header", "large"}, {}, std::array<int, 333>{i});
    plan.add({"header", "small"}, {}, i + 1);
  }
  Plan copy = plan;
  plan = plan_of(kH100, "small");
  copy.run();
  ASSERT_EQ(launches.size(), kLaunches);
  for (int i = 0; i < kLaunches; ++i) EXPECT_EQ(launches[i].first_word, i);
}

TEST_F(PlanTest, AKernelRunsInEachContextOfItsDevice) {
  const CUcontext contexts[] = {mock::new_context(0), mock::new_context(0)};
  for (const int turn : {0, 1, 0, 1}) {
    cuCtxSetCurrent(contexts[turn]);
    plan_of(kH100, "in_two_contexts").run();
    EXPECT_EQ(launches.back().context, contexts[turn]);
  }
}

TEST_F(PlanTest, AKeptNameGivesEachDeviceItsOwnKernel) {
  const KernelName name{"header", "kept"};
  const KernelCounts before = kernel_counts();
  for (const int device : {0, 0, 1, 2, 0}) {
    Plan plan(on_device(device));
    plan.add(name, {.shared_bytes = 90000}, 0);
    plan.run();
  }
  EXPECT_EQ(launches.size(), 5);
  EXPECT_EQ(kernel_counts().loaded, before.loaded + 3);
}

TEST_F(PlanTest, DependentLaunchNeedsHopperAndTheContextsLeave) {
  plan_of({.backend = Backend::kCuda, .dependent_launch = false}, "serial").run();
  plan_of(on_device(2), "serial").run();
  EXPECT_FALSE(launches.at(0).dependent);
  EXPECT_FALSE(launches.at(1).dependent);
  EXPECT_THAT(mock::last_flags(), testing::AllOf(HasSubstr("sm_89"), HasSubstr("HOPPER=0")));
}

TEST_F(PlanTest, NothingCompilesOrLoadsAfterPreparing) {
  Plan::prepare(
      std::array{plan_of(kH100, "warm_a"), plan_of(kH100, "warm_b"), plan_of(kH100, "warm_a")});
  const KernelCounts before = kernel_counts();
  EXPECT_TRUE(launches.empty());
  plan_of(kH100, "warm_a", {.shared_bytes = 100000}).run();
  plan_of(kH100, "warm_b").run();
  EXPECT_THAT(kernel_counts(),
              testing::FieldsAre(before.compiled, before.read_from_disk, before.loaded));
}

TEST_F(PlanTest, OfflineCompilingFillsTheCacheThatACardReads) {
  const KernelCounts before = kernel_counts();
  Plan::prepare(std::array{plan_of(on_device(kOfflineDevice), "ahead")});
  EXPECT_EQ(current_context(), nullptr);
  plan_of(kH100, "ahead").run();
  EXPECT_THAT(kernel_counts(), testing::FieldsAre(before.compiled + 1, before.read_from_disk + 1,
                                                  before.loaded + 1));
  EXPECT_THAT([] { plan_of(on_device(kOfflineDevice), "ahead").run(); },
              fails_with<std::invalid_argument>("not run"));
}

TEST_F(PlanTest, FirstCallIsLegalUnderCapture) {
  mock::state().capturing = true;
  plan_of(kH100, "captured").run();
  EXPECT_EQ(launches.size(), 1);
}

TEST_F(PlanTest, UsesASecondContextAndRestoresAnotherDevices) {
  plan_of(kH100, "contexts").run();
  CUcontext primary = current_context();
  CUcontext second = mock::new_context(0);
  cuCtxSetCurrent(second);
  plan_of(kH100, "contexts").run();
  plan_of(on_device(1), "contexts", {.shared_bytes = 100000}).run();
  EXPECT_EQ(launches.at(0).context, primary);
  EXPECT_EQ(launches.at(1).context, second);
  EXPECT_THAT(launches.at(2).context, testing::Not(testing::AnyOf(primary, second)));
  EXPECT_EQ(current_context(), second);
}

TEST_F(PlanTest, RacingThreadsCompileAndLoadEachKernelOnce) {
  constexpr int kThreads = 8;
  constexpr int kKernels = 20;
  const KernelCounts before = kernel_counts();
  const int retains = mock::state().retains;
  std::vector<std::jthread> threads;
  for (int thread = 0; thread < kThreads; ++thread) {
    threads.emplace_back([thread] {
      for (int i = 0; i < kKernels; ++i) {
        Plan plan = plan_of(kH100, "race" + std::to_string(i), {.shared_bytes = thread * 20000});
        plan.add({"header", "race" + std::to_string(kKernels - 1 - i)}, {}, 0);
        plan.run();
      }
    });
  }
  threads.clear();
  EXPECT_EQ(launches.size(), 2 * kThreads * kKernels);
  EXPECT_EQ(kernel_counts().compiled, before.compiled + kKernels);
  EXPECT_EQ(kernel_counts().loaded, before.loaded + kKernels);
  EXPECT_LE(mock::state().retains, retains + 1);
}

TEST_F(PlanTest, AFailureLaunchesNothingAndCanBeRetried) {
  Plan plan = plan_of(kH100, "sound");
  plan.add({"header", "broken"}, {}, 0);
  EXPECT_THAT([&] { plan.run(); }, fails_with<std::runtime_error>("could not compile broken"));
  mock::state().fail_loads = true;
  EXPECT_THAT([] { plan_of(kH100, "retried").run(); },
              fails_with<std::runtime_error>("loading retried"));
  EXPECT_TRUE(launches.empty());
  mock::state().fail_loads = false;
  plan_of(kH100, "retried").run();
  EXPECT_EQ(launches.size(), 1);
}

TEST_F(PlanTest, RefusesWhatTheCardCannotDo) {
  EXPECT_THAT([] { card_of(on_device(3)); },
              fails_with<std::runtime_error>("T4 has compute capability 7.5"));
  EXPECT_THAT([] { card_of(on_device(4)); }, fails_with<std::invalid_argument>("are 4 CUDA"));
  EXPECT_THROW(card_of(on_device(-2)), std::invalid_argument);
  EXPECT_THROW(plan_of(on_device(2), "k", {.shared_bytes = 102400}), std::invalid_argument);
  EXPECT_THROW(plan_of(on_device(2), "k", {.blocks = 2, .cluster_blocks = 2}),
               std::invalid_argument);
  EXPECT_THROW(plan_of(kH100, "k", {.blocks = int64_t{1} << 31}), std::invalid_argument);
  EXPECT_THAT([] { plan_of(kH100, "full", {.shared_bytes = 227 * 1024}).run(); },
              fails_with<std::logic_error>("needs 232464 bytes"));
}

TEST_F(PlanTest, ScratchIsAlignedAndFitsAtAnyBase) {
  Plan plan(kH100);
  EXPECT_EQ(plan.scratch_bytes(), 0);
  using Pointers = std::array<void*, 2>;
  plan.add({"header", "scratch"}, {}, Pointers{plan.scratch<int>(65), plan.scratch<char>(256)});
  std::array<char*, 2> got{};
  mock::state().see_params = [&](const mock::Launch&, const void* params) {
    std::memcpy(got.data(), params, sizeof(got));
  };
  std::vector<char> memory(plan.scratch_bytes() + 256);
  for (int offset = 0; offset < 256; ++offset) {
    plan.run(Workspace{&memory[offset], plan.scratch_bytes()});
    EXPECT_EQ(reinterpret_cast<uintptr_t>(got[0]) % 256, 0);
    EXPECT_GE(got[0], &memory[offset]);
    EXPECT_EQ(got[1], got[0] + 512);
    EXPECT_LE(got[1] + 256, &memory[offset] + plan.scratch_bytes());
  }
  mock::state().see_params = nullptr;
  EXPECT_THAT(
      [&] {
        plan.run(Workspace{memory.data(), 100});
      },
      fails_with<std::invalid_argument>("has 100 bytes, expected at least 1023"));
}

TEST_F(PlanTest, AnInterruptEndsACompilationThatALaterCallCompletes) {
  Plan plan(kH100);
  for (int i = 0; i < 64; ++i) plan.add({"header", "interrupted" + std::to_string(i)}, {}, i);
  const auto usual = interrupt_check.exchange([] { throw std::runtime_error("stop"); });
  EXPECT_THAT([&] { plan.run(); }, fails_with<std::runtime_error>("stop"));
  EXPECT_THAT(launches, ElementsAre());
  interrupt_check = usual;
  plan.run();
  EXPECT_EQ(launches.size(), 64);
}

TEST_F(PlanTest, EncodesTensorMapsOnAThreadWithNoContext) {
  alignas(16) static char data[16];
  const TensorMapShape shape{data, {200, 7, 1}, {208, 3}, {64, 8, 1}, 64};
  Plan plan(kH100);
  plan.add({"header", "mapped"}, {}, std::array<uint64_t, 16>{},
           std::array{MapField{0, TensorMap(shape)}});
  plan.run();
  EXPECT_EQ(launches.at(0).first_word, static_cast<int>(reinterpret_cast<uintptr_t>(data)));
  EXPECT_THAT(mock::state().tensor_map,
              ElementsAre(200, 7, 1, 208, 208, 64, 8, 1, CU_TENSOR_MAP_SWIZZLE_64B,
                          CU_TENSOR_MAP_L2_PROMOTION_L2_256B));
  EXPECT_THAT(([&] {
                TensorMap({data, {200, 7, 1}, {200, 0}, {64, 8, 1}});
              }),
              fails_with<std::logic_error>("multiples of 16"));
  EXPECT_THAT(([&] {
                TensorMap({data, {256, 7, 1}, {256, 0}, {256, 8, 1}});
              }),
              fails_with<std::logic_error>("wider than the swizzle"));
}

TEST_F(PlanTest, SystemInfoNamesEachDevice) {
  const SystemInfo info = system_info();
  EXPECT_THAT(info.driver.description, HasSubstr("CUDA 13.0"));
  EXPECT_THAT(info.devices.at(0).description, HasSubstr("Mock H100, sm_90a, 114 SMs"));
  EXPECT_FALSE(info.devices.at(3).usable);
  EXPECT_EQ(current_context(), nullptr);
}

// Switches are read once, so each of these runs in a process of its own.
template <class Body>
void with_switch(const char* name, const char* value, const Body& body, const char* output) {
  GTEST_FLAG_SET(death_test_style, "threadsafe");
  setenv(name, value, 1);
  const auto child = [&] {
    try {
      body();
    } catch (const std::exception& error) {
      std::fputs(error.what(), stderr);
    }
    std::exit(0);
  };
  EXPECT_EXIT(child(), testing::ExitedWithCode(0), HasSubstr(output));
  unsetenv(name);
}

void print_card() {
  plan_of(kH100, "printed").run();
  const Card& card = card_of(kH100);
  std::fprintf(stderr, "%d %d %d %d %d %s", card.capability, card.hopper, card.fp8_mma, card.sms,
               card.block_shared_bytes, mock::last_flags().c_str());
}

TEST(SwitchDeathTest, Nvrtc126IsTheOldestAndAnOlderOneIsToldWhatToInstall) {
  with_switch("MOCK_NVRTC_12_MINOR", "6", print_card, "sm_90a");
  with_switch("MOCK_NVRTC_12_MINOR", "4", print_card, "12.4, expected 12.6 or later. Install");
}

TEST(SwitchDeathTest, StrictModeRefusesSpills) {
  with_switch(
      "NARROWMM_STRICT", "1", [] { plan_of(kH100, "spills").run(); }, "spills uses local");
}

TEST(SwitchDeathTest, EmulationKeepsTheRealSmsAndInstructionSet) {
  with_switch("NARROWMM_EMULATE", "sm_86", print_card,
              "86 0 0 114 101376 --gpu-architecture=sm_90 ");
}

TEST(SwitchDeathTest, EmulationRefusesAnUnknownCard) {
  with_switch("NARROWMM_EMULATE", "a100", print_card, "\"a100\", expected sm_80");
}

TEST(SwitchDeathTest, DefinesReachTheCompiler) {
  with_switch("NARROWMM_DEFINES", "A=1  B", print_card, "-DA=1 -DB ");
}

TEST(SwitchDeathTest, LogNamesLaunches) {
  with_switch("NARROWMM_LOG", "1", print_card, "launch printed with 1 blocks");
}

}  // namespace
}  // namespace narrowmm::cuda

int main(int count, char** arguments) {
  testing::InitGoogleMock(&count, arguments);
  static const narrowmm::TemporaryFolder cache;
  setenv("NARROWMM_CACHE_DIR", cache.path().c_str(), 1);
  return RUN_ALL_TESTS();
}
