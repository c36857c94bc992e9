#include "cuda/plan/layer/router.h"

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

Matrix plan_router(Plan& plan, const MoeArgs& args) {
  const Matrix& weights = args.router.weights;
  const Matrix logits = args.last_stage == LastStage::kRouter
                            ? args.out
                            : plan_matrix(plan, args.router_format(), 1, args.x.rows, weights.rows);
  if (weights.format == args.x.format) {
    plan_on_tensor_cores(plan, args, logits);
  } else {
    plan_in_fp32(plan, args, logits);
  }
  return logits;
}

}  // namespace narrowmm::cuda
