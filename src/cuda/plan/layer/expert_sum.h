// How a layer adds up its experts' outputs: by a kernel of its own, or within its second GEMM.
#pragma once

#include <string_view>

#include "cuda/plan/gemm/launch.h"
#include "cuda/plan/steps/steps.h"

namespace narrowmm::cuda {

class ExpertSum {
 public:
  // `name` is the third part of a layer's config: "apart", "a<columns of a slab>" for atomics,
  // "r<columns>d<slabs>" for a ring, or empty to choose. Changes `second` to suit.
  ExpertSum(const Plan& plan, const MoeArgs& args, const Dispatch& dispatch, std::string_view name,
            const TileConfig& config, GemmLaunch& second);

  // Whether plan_between_gemms() launches a kernel.
  bool separates_gemms() const { return way_ == RowSum::kAtomic && args_.out.data == args_.x.data; }

  void plan_before_gemms(Plan& plan) const;
  void plan_between_gemms(Plan& plan) const;
  void plan_after_gemms(Plan& plan) const;

 private:
  const MoeArgs& args_;
  FinalizeArgs apart_;
  RowSum way_;
};

}  // namespace narrowmm::cuda
