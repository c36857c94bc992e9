#include "cuda/plan/layer/open_activation.h"

#include "cuda/plan/steps/support.h"
#include "numerics/formats/format_list.h"

namespace narrowmm::cuda {

using namespace stages;
using namespace support;

namespace {

// Whether the two are the even and odd rows of one projection. A GEMM reads that in place, but
// would copy either half.
bool are_interleaved(const Projection& gate, const Projection& up) {
  const Matrix& a = gate.weights;
  const Matrix& b = up.weights;
  return a.row_map.step == 2 && b.row_map.step == 2 && a.data == b.data && a.scales == b.scales &&
         a.row_stride_bytes == b.row_stride_bytes && a.batch_stride_bytes == b.batch_stride_bytes &&
         a.global_scale == b.global_scale && formats::format_info(a.format).group_rows == 1 &&
         gate.bias.data == up.bias.data && gate.channel_scale.data == up.channel_scale.data;
}

}  // namespace

OpenActivation::OpenActivation(Plan& plan, const MoeArgs& args, const Matrix& intermediate,
                               GemmLaunch& first)
    : params_{.gate = {.addend = args.gate_addend, .saved = args.saved_gate},
              .up = {.addend = args.up_addend, .saved = args.saved_up},
              .activation = args.activation,
              .output_scale = args.up_output_scale,
              .out = intermediate,
              .saved = args.saved_intermediate} {
  const auto take = [&](const Projection& projection, ActivationInput& input) {
    input.sums = plan_matrix(plan, Format::kFp32, 1, intermediate.rows, projection.weights.rows);
    return plan_weights(plan, nullptr, projection, first.tokens.element);
  };
  ActivationInput& gate = params_.gate;
  ActivationInput& up = params_.up;
  if (!is_gated(args.activation.kind)) {
    first.weights = take(args.up, up);
    first.out = up.sums;
    return;
  }
  if (are_interleaved(args.gate, args.up)) {
    Projection both = args.up;
    both.weights.rows *= 2;
    both.weights.row_map = {.shuffle = args.up.weights.row_map.shuffle};
    first.weights = take(both, gate);
    up.sums = gate.sums;
    gate.first = args.gate.weights.row_map.first;
    up.first = args.up.weights.row_map.first;
    gate.step = up.step = 2;
  } else {
    first.weights = take(args.gate, gate);
    up_weights_ = take(args.up, up);
  }
  first.out = gate.sums;
}

std::optional<GemmLaunch> OpenActivation::up_launch(const GemmLaunch& first) const {
  if (!up_weights_) return std::nullopt;
  GemmLaunch launch = first;
  launch.weights = *up_weights_;
  launch.out = params_.up.sums;
  launch.draws_spare_tickets = true;
  return launch;
}

void OpenActivation::plan_activation(Plan& plan, const Dispatch& dispatch) const {
  ActivateParams params = params_;
  params.slot_to_row = dispatch.slot_to_row;
  params.row_batch = dispatch.live.row_batch;
  const int64_t warps = params.out.rows * divide_up(params.out.columns, kWarpRunColumns);
  plan.add(stage_kernel("cuda/kernels/layer/activate.cuh", "activate_kernel",
                        static_cast<int>(params.activation.kind)),
           row_launch(plan, warps * 32), params);
}

}  // namespace narrowmm::cuda
