// A layer's backward as a C++ program calls it, with exactly the workspace that it asks for.
#include "narrowmm/backward.h"

#include <gtest/gtest.h>

#include <cmath>
#include <numeric>

#include "support/matrices.h"

namespace narrowmm::testing {
namespace {

// With no activation the output is linear in x and in the weights. For any gradient g, the product
// <g, y> then equals <the gradient of x, x>, and likewise for the weights.
TEST(CpuBackward, IsTheAdjointOfALinearLayer) {
  constexpr int kTokens = 7;
  constexpr int kSlots = 2 * kTokens;
  constexpr int kHidden = 288;
  constexpr int kChannels = 48;
  const Owned x = random_matrix(Format::kBf16, {1, kTokens, kHidden}, 1);
  const Owned logits = random_matrix(Format::kFp32, {1, kTokens, 5}, 2);
  const Owned up = random_matrix(Format::kNvfp4, {5, kChannels, kHidden}, 3);
  const Owned down = random_matrix(Format::kNvfp4, {5, kHidden, kChannels}, 4);
  const Owned rows(Format::kBf16, {1, kSlots, kHidden});
  const Owned saved(Format::kBf16, {1, kSlots, kChannels});
  const Owned y(Format::kBf16, {1, kTokens, kHidden});
  std::vector<int32_t> ids(kSlots);
  std::vector<int32_t> slot_to_row(kSlots);
  std::vector<float> weights(kSlots);
  const MoeArgs layer{.x = x,
                      .routing = {.top_k = 2},
                      .logits = logits,
                      .placement = {5, 5},
                      .up = {up},
                      .down = {down},
                      .activation = {},
                      .out = rows,
                      .chosen_ids = ids.data(),
                      .saved_up = saved,
                      .last_stage = LastStage::kExperts,
                      .slot_to_row = slot_to_row.data(),
                      .slot_weights = weights.data()};
  std::vector<std::byte> scratch(moe_workspace_bytes({}, layer));
  moe({}, layer, {scratch.data(), std::ssize(scratch)});
  finalize({}, {rows, 2, slot_to_row.data(), {weights.data()}, y});

  for (const int32_t slab_bytes : {0, 1, 80000}) {
    const Owned of_sums(Format::kBf16, {1, kSlots, kChannels});
    const Owned of_x(Format::kFp32, {1, kTokens, kHidden});
    std::vector<float> of_weights(kSlots, NAN);
    const MoeBackwardArgs args{.layer = layer,
                               .gradient = y,
                               .slab_bytes = slab_bytes,
                               .sums_gradient = of_sums,
                               .x_gradient = of_x,
                               .slot_weights_gradient = of_weights.data()};
    std::vector<std::byte> exact(moe_backward_workspace_bytes({}, args));
    moe_backward({}, args, {exact.data(), std::ssize(exact)});
    for (int token = 0; token < kTokens; ++token) {
      const double wanted = dot(y, 0, token, y, 0, token);
      const float* own = &weights[2 * token];
      EXPECT_NEAR(dot(of_x, 0, token, x, 0, token) / wanted, 1, 1e-2);
      EXPECT_NEAR(std::inner_product(own, own + 2, &of_weights[2 * token], 0.0) / wanted, 1, 1e-2);
    }
  }
}

}  // namespace
}  // namespace narrowmm::testing
