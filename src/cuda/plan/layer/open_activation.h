// A layer's first GEMM without its activation, which a kernel of its own then applies: the way in
// for addends, and the way out for what the caller saves.
#pragma once

#include "cuda/kernels/layer/params.h"
#include "cuda/plan/gemm/launch.h"
#include "cuda/plan/steps/steps.h"

namespace narrowmm::cuda {

class OpenActivation {
 public:
  // Gives `first` its weights and its output. The activation's results go to `intermediate`.
  OpenActivation(Plan& plan, const MoeArgs& args, const Matrix& intermediate, GemmLaunch& first);

  // If `first` makes only the gate, the same launch for the up projection.
  std::optional<GemmLaunch> up_launch(const GemmLaunch& first) const;

  // Follows those launches.
  void plan_activation(Plan& plan, const Dispatch& dispatch) const;

 private:
  stages::ActivateParams params_;
  std::optional<GemmWeights> up_weights_;
};

}  // namespace narrowmm::cuda
