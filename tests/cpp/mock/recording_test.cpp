#include "cuda/runtime/recording.h"

#include <cstring>
#include <thread>

#include "cuda/kernels/gemm/params.h"
#include "cuda/runtime/plan.h"
#include "fixture.h"

namespace narrowmm::cuda {
namespace {

using testing::_;
using testing::ElementsAre;
using testing::FieldsAre;

char* at(uintptr_t address) { return reinterpret_cast<char*>(address); }

struct Params {
  uint64_t maps[2][16];
  struct {
    bool flag;
    const char* data;
  } operands[2];
  uint64_t number;
  char* scratch;
  const char* absent;
};

class RecordingTest : public MockTest {
 protected:
  void SetUp() override {
    MockTest::SetUp();
    mock::state().see_params = [this](const mock::Launch&, const void* params) {
      std::memcpy(&seen.emplace_back(), params, sizeof(Params));
    };
  }
  void TearDown() override { mock::state().see_params = nullptr; }

  static void run(const char* kernel, const Params& params = {},
                  std::span<const MapField> maps = {}) {
    Plan plan(kH100, {});
    plan.add({"header", kernel}, {}, params, maps);
    plan.run();
  }

  std::vector<Params> seen;
};

TEST(AddressFields, AreThePointersAtAnyDepth) {
  EXPECT_THAT(address_fields<Params>(), ElementsAre(264, 280, 296, 304));
  EXPECT_THAT(address_fields<int>(), ElementsAre());
  EXPECT_THAT(address_fields<GemmParams>(),
              testing::IsSupersetOf({offsetof(GemmParams, weights[1].matrix.global_scale),
                                     offsetof(GemmParams, numbers[kOutGlobalScale].values),
                                     offsetof(GemmParams, out_scales)}));
}

TEST_F(RecordingTest, KeepsItsOwnThreadsLaunchesForLater) {
  Recording recording([] {
    run("first");
    std::jthread([] { run("other_thread"); }).join();
    run("second");
  });
  run("later");
  EXPECT_EQ(launches.size(), 2);
  launches.clear();
  cuCtxSetCurrent(nullptr);
  int stream = 0;
  recording.run({&stream});
  EXPECT_THAT(launches,
              ElementsAre(FieldsAre("first", testing::NotNull(), &stream, _, _, _, _, true, _),
                          FieldsAre("second", _, &stream, _, _, _, _, true, _)));
}

TEST_F(RecordingTest, FillsInAddressesAndNothingElse) {
  Recording recording([] {
    Plan plan(kH100, {at(Binding::placeholder(2)), Binding::kReachBytes});
    plan.scratch<char>(1);
    const Params params{.operands = {{true, at(Binding::placeholder(0) + 7)},
                                     {false, at(Binding::placeholder(1) - 5000)}},
                        .number = Binding::placeholder(0),
                        .scratch = plan.scratch<char>(300)};
    plan.add({"header", "bound"}, {}, params);
    plan.run();
  });
  EXPECT_EQ(recording.workspace_bytes(), 256 + 512);
  for (const uintptr_t base : {uintptr_t{1} << 20, uintptr_t{0x7F12} << 32}) {
    recording.run({nullptr, std::array{base, 2 * base, 3 * base}});
    const Params& got = seen.back();
    EXPECT_EQ(got.operands[0].data, at(base + 7));
    EXPECT_EQ(got.operands[1].data, at(2 * base - 5000));
    EXPECT_EQ(got.scratch, at(3 * base + 256));
    EXPECT_EQ(got.number, Binding::placeholder(0));
    EXPECT_EQ(got.absent, nullptr);
  }
}

// The mock's descriptor starts with its address.
TEST_F(RecordingTest, TensorMapsFollowTheirArrays) {
  const auto map_of = [](size_t region) {
    return TensorMap({at(Binding::placeholder(region) + 16), {64, 8, 1}, {64, 0}, {64, 8, 1}});
  };
  Recording recording([&] {
    run("two_maps", {}, std::array{MapField{0, map_of(0)}, MapField{128, map_of(1)}});
    run("one_map_twice", {}, std::array{MapField{0, map_of(1), 2}});
  });
  for (const uintptr_t moving : {512, 512, 1024, 512}) {
    seen.clear();
    recording.run({nullptr, std::array<uintptr_t, 2>{256, moving}});
    EXPECT_THAT((std::array{seen[0].maps[0][0], seen[0].maps[1][0], seen[1].maps[0][0],
                            seen[1].maps[1][0]}),
                ElementsAre(256 + 16, moving + 16, moving + 16, moving + 16));
  }
}

TEST_F(RecordingTest, AnExceptionEndsIt) {
  EXPECT_THROW(Recording([] { run("broken"); }), std::exception);
  EXPECT_EQ(Recording::current(), nullptr);
}

}  // namespace
}  // namespace narrowmm::cuda
