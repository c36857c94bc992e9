#include "cuda/plan/backward.h"

#include "cuda/kernels/backward/params.h"
#include "cuda/plan/gemm/launch.h"
#include "cuda/plan/steps/support.h"

namespace narrowmm::cuda {

using namespace stages;
using namespace support;

namespace {

constexpr const char* kGradients = "cuda/kernels/backward/gradients.cuh";
constexpr int kLanes = 32;

// A warp for each of `items`.
template <class Step>
Plan plan_warps(const Context& context, const char* kernel, int64_t items, const Step& step) {
  Plan plan(context);
  plan.add(stage_kernel(kGradients, kernel, kRowThreads),
           {divide_up(items, kRowThreads / kLanes), kRowThreads}, step);
  return plan;
}

// Plans all that does not depend on the config.
GemmLaunch plan_operands(Plan& plan, const SlabProduct& step) {
  return {.weights = plan_weights(plan, nullptr, {step.slab}, Format::kBf16),
          .out = step.out,
          .batch_invariant = step.batch_invariant,
          .tokens = plan_tokens(plan, step.x, {}),
          .token_rows = step.x.rows,
          .route = step.route};
}

TileTable slab_tiles(Plan& plan, const SlabProduct& step, int token_tile) {
  if (!step.is_grouped()) return {};
  return reserve_tiles(plan, step.out.rows, step.slab.batches, token_tile);
}

}  // namespace

Plan plan_step(const Context& context, const formats::Transposition& step) {
  const Matrix& out = step.out;
  const bool is_packed16 = step.in.layout == Layout::kPacked16;
  const int leading = is_packed16 ? packed::leading_columns(step.in.column_phase) : 0;
  const auto parts = [](int64_t count, int size) {
    return static_cast<uint32_t>(divide_up(count, size));
  };
  const uint32_t first_chunk = (step.first_column + leading) / packed::kChunkColumns;
  const uint32_t end_chunk = parts(step.first_column + leading + out.rows, packed::kChunkColumns);
  const uint32_t groups = parts(end_chunk - first_chunk, kTransposedChunks);
  const uint32_t row_tiles = parts(out.columns, kTransposedRows);
  Plan plan(context);
  plan.add(stage_kernel("cuda/kernels/backward/transpose.cuh", "transpose_kernel", step.in.format,
                        is_packed16),
           {out.batches * groups * row_tiles, kRowThreads},
           TransposeParams{step, leading, first_chunk, end_chunk, groups, row_tiles});
  return plan;
}

Plan plan_step(const Context& context, const SlabProduct& step) {
  Plan plan(context);
  GemmLaunch launch = plan_operands(plan, step);
  GemmProblem problem = problem_of(plan, launch);
  if (!step.is_grouped()) {
    problem.expect_uniform(step.out.rows);
  } else {
    problem.expect_routed(step.tokens, step.chance, 0);
  }
  const TileConfig config = choose_configs(plan, {problem}).configs[0];
  launch.tiles = slab_tiles(plan, step, config.tokens);
  if (step.is_grouped()) {
    const auto end_batch = static_cast<int32_t>(step.first_batch + step.slab.batches);
    plan.add(
        stage_kernel("cuda/kernels/backward/slab_tiles.cuh", "slab_tiles_kernel", kRowThreads),
        {1, kRowThreads},
        SlabTilesParams{step.counts, step.first_batch, end_batch, config.tokens, launch.tiles});
  }
  plan_gemm_launch(plan, launch, config);
  return plan;
}

int64_t scratch_bytes(const Context& context, const SlabProduct& step) {
  Plan plan(context);
  plan_operands(plan, step);
  slab_tiles(plan, step, kSmallestTokenTile);
  return plan.scratch_bytes();
}

Plan plan_step(const Context& context, const formats::ActivationGradient& step) {
  Plan plan(context);
  plan.add(stage_kernel(kGradients, "activation_gradient_kernel",
                        static_cast<int>(step.activation.kind)),
           row_launch(plan, step.out.batches * step.out.rows * kLanes), step);
  return plan;
}

Plan plan_step(const Context& context, const formats::SlotDots& step) {
  return plan_warps(context, "slot_dots_kernel", step.tokens.rows * step.slots_per_token, step);
}

Plan plan_step(const Context& context, const formats::LogitGradient& step) {
  return plan_warps(context, "logit_gradient_kernel", step.logits.rows, step);
}

}  // namespace narrowmm::cuda
