#include "cuda/runtime/binding.h"

#include <cstring>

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

class BindingTest : public MockTest {
 protected:
  void SetUp() override {
    MockTest::SetUp();
    mock::state().see_params = [this](const mock::Launch&, const void* params) {
      std::memcpy(&seen.emplace_back(), params, sizeof(Params));
    };
  }
  void TearDown() override { mock::state().see_params = nullptr; }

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

TEST_F(BindingTest, APlanLaunchesNothingUntilItRunsOnTheGivenStream) {
  Plan plan(kH100);
  plan.add({"header", "first"}, {}, Params{});
  size_t launched_before_the_library = 0;
  plan.end_with([&](const Binding&) { launched_before_the_library = launches.size(); });
  EXPECT_THAT(launches, ElementsAre());
  cuCtxSetCurrent(nullptr);
  int stream = 0;
  plan.run(Binding{&stream});
  EXPECT_THAT(launches,
              ElementsAre(FieldsAre("first", testing::NotNull(), &stream, _, _, _, _, true, _)));
  EXPECT_EQ(launched_before_the_library, 1);
}

TEST_F(BindingTest, FillsInAddressesAndNothingElse) {
  Plan plan(kH100);
  plan.scratch<char>(1);
  const Params params{
      .operands = {{true, at(Binding::slot(1) + 7)}, {false, at(Binding::slot(2) - 5000)}},
      .number = Binding::slot(1),
      .scratch = plan.scratch<char>(300)};
  plan.add({"header", "bound"}, {}, params);
  for (const uintptr_t base : {uintptr_t{1} << 20, uintptr_t{0x7F12} << 32}) {
    plan.run(Binding{nullptr, std::array{3 * base, base, 2 * base}});
    const Params& got = seen.back();
    EXPECT_EQ(got.operands[0].data, at(base + 7));
    EXPECT_EQ(got.operands[1].data, at(2 * base - 5000));
    EXPECT_EQ(got.scratch, at(3 * base + 256));
    EXPECT_EQ(got.number, Binding::slot(1));
    EXPECT_EQ(got.absent, nullptr);
  }
}

// The mock's descriptor starts with its address.
TEST_F(BindingTest, TensorMapsFollowTheirArrays) {
  const auto map_of = [](size_t region) {
    return TensorMap({at(Binding::slot(region) + 16), {64, 8, 1}, {64, 0}, {64, 8, 1}});
  };
  Plan plan(kH100);
  plan.add({"header", "two_maps"}, {}, Params{},
           std::array{MapField{0, map_of(0)}, MapField{128, map_of(1)}});
  plan.add({"header", "one_map_twice"}, {}, Params{}, std::array{MapField{0, map_of(1), 2}});
  for (const uintptr_t moving : {512, 512, 1024, 512}) {
    seen.clear();
    plan.run(Binding{nullptr, std::array<uintptr_t, 2>{256, moving}});
    EXPECT_THAT((std::array{seen[0].maps[0][0], seen[0].maps[1][0], seen[1].maps[0][0],
                            seen[1].maps[1][0]}),
                ElementsAre(256 + 16, moving + 16, moving + 16, moving + 16));
  }
}

}  // namespace
}  // namespace narrowmm::cuda
