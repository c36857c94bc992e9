#include "cuda/plan/layer/router.h"

#include <bit>

#include "cuda/kernels/decode/params.h"
#include "cuda/kernels/layer/params.h"
#include "cuda/plan/backend.h"
#include "cuda/plan/gemm/launch.h"
#include "cuda/plan/steps/support.h"
#include "numerics/formats/format_list.h"

namespace narrowmm::cuda {

using namespace stages;
using namespace support;

namespace {

void plan_on_tensor_cores(Plan& plan, const MoeArgs& args, const Matrix& logits) {
  GemmLaunch launch;
  launch.weights = plan_weights(plan, nullptr, args.router, args.x.format);
  launch.batch_invariant = args.options.batch_invariant;
  launch.tokens = plan_tokens(plan, args.x, {.element = args.x.format});
  launch.token_rows = args.x.rows;
  launch.out = logits;
  GemmProblem problem = problem_of(plan, launch);
  problem.expect_uniform(args.x.rows);
  plan_gemm_launch(plan, launch, choose_configs(plan, {problem}).configs[0]);
}

bool takes_vector_loads(const Matrix& matrix) {
  const auto address_bits = static_cast<int64_t>(reinterpret_cast<uintptr_t>(matrix.data));
  const int run_bytes = kRouterLaneColumns * formats::format_info(matrix.format).bits / 8;
  return (address_bits | matrix.row_stride_bytes) % run_bytes == 0;
}

struct WarpTile {
  int tokens;
  int experts;
  int token_warps;  // in a block
};

// Few tokens need many warps to stream the weights; many need sums that share their loads.
WarpTile warp_tile(int64_t tokens) {
  if (tokens <= 16) return {4, 1, 1};
  return tokens <= 256 ? WarpTile{4, 4, 2} : WarpTile{8, 8, 4};
}

void plan_in_fp32(Plan& plan, const MoeArgs& args, const Matrix& logits) {
  const Matrix& x = args.x;
  const Matrix& weights = args.router.weights;
  const WarpTile tile = warp_tile(row_bucket(x.rows));
  const int64_t expert_blocks = divide_up(weights.rows, int64_t{tile.experts} * kRouterExpertWarps);
  const bool vectors = takes_vector_loads(x) && takes_vector_loads(weights);
  plan.add(stage_kernel("cuda/kernels/layer/router.cuh", "router_kernel", x.format, weights.format,
                        tile.tokens, tile.experts),
           {divide_up(x.rows, int64_t{tile.tokens} * tile.token_warps) * expert_blocks,
            tile.token_warps * kRouterExpertWarps * 32},
           RouterParams{x, weights, args.router.bias, logits,
                        static_cast<int32_t>(vectors ? x.columns / kRouterStepColumns : 0),
                        static_cast<int32_t>(expert_blocks)});
}

}  // namespace

bool has_few_logits(const Plan& plan, const MoeArgs& args) {
  const Matrix& weights = args.router.weights;
  return plan.card().hopper && !args.options.batch_invariant &&
         args.x.rows <= decode::kMostTokens && is_aligned(args.x) && is_plain(weights) &&
         is_aligned(weights) && weights.columns % decode::kLogitLaneColumns == 0 &&
         !args.router.channel_scale.data &&
         weights.rows <= int64_t{decode::kRouterWarps} * plan.sms();
}

void plan_few_logits(Plan& plan, const MoeArgs& args, const Matrix& logits, bool releases_first) {
  const Matrix& weights = args.router.weights;
  const auto block_rows = static_cast<unsigned>(divide_up(weights.rows, plan.sms()));
  plan.add(
      stage_kernel("cuda/kernels/decode/logits.cuh", "decode::logits_kernel", args.x.format,
                   weights.format, args.x.rows == 1 ? 1 : 4),
      {plan.sms(), decode::kRouterWarps * 32, plan.card().sm_shared_bytes / 3},
      decode::LogitsParams{args.x, weights, args.router.bias, logits,
                           static_cast<int32_t>(decode::kRouterWarps / std::bit_ceil(block_rows)),
                           releases_first});
}

Matrix plan_router(Plan& plan, const MoeArgs& args) {
  constexpr int64_t kMostProducts = 48 << 10;  // on an SM, beyond which tensor cores are quicker
  const Matrix& weights = args.router.weights;
  const int64_t products = args.x.rows * divide_up(weights.rows, plan.sms()) * weights.columns;
  const Matrix logits = args.last_stage == LastStage::kRouter
                            ? args.out
                            : plan_matrix(plan, args.router_format(), 1, args.x.rows, weights.rows);
  if (has_few_logits(plan, args) && products <= kMostProducts) {
    plan_few_logits(plan, args, logits, false);
  } else if (weights.format == args.x.format) {
    plan_on_tensor_cores(plan, args, logits);
  } else {
    plan_in_fp32(plan, args, logits);
  }
  return logits;
}

}  // namespace narrowmm::cuda
