// Each step of a backward.
#pragma once

#include "core/slab_product.h"
#include "numerics/backward_steps.h"
#include "numerics/routing/gradient.h"

namespace narrowmm::cpu {

void run_step(const formats::Transposition& step);
void run_step(const SlabProduct& step);
void run_step(const formats::ActivationGradient& step);
void run_step(const formats::SlotDots& step);
void run_step(const formats::LogitGradient& step);

}  // namespace narrowmm::cpu
