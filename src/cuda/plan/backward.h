// The launches of each step of a backward.
#pragma once

#include "core/slab_product.h"
#include "cuda/runtime/plan.h"
#include "numerics/backward_steps.h"
#include "numerics/routing/gradient.h"

namespace narrowmm::cuda {

Plan plan_step(const Context& context, const formats::Transposition& step);
Plan plan_step(const Context& context, const SlabProduct& step);
Plan plan_step(const Context& context, const formats::ActivationGradient& step);
Plan plan_step(const Context& context, const formats::SlotDots& step);
Plan plan_step(const Context& context, const formats::LogitGradient& step);

// No other step takes any.
int64_t scratch_bytes(const Context& context, const SlabProduct& step);

}  // namespace narrowmm::cuda
