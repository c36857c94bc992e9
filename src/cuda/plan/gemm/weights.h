// Which weights the GEMM kernel reads in place, and how it finds them.
#pragma once

#include "cuda/kernels/gemm/params.h"
#include "cuda/kernels/gemm/variant.h"
#include "cuda/runtime/plan.h"
#include "narrowmm/gemm.h"

namespace narrowmm::cuda {

// The MMA's type for these weights and tokens.
Format mma_element(const Card& card, const Matrix& weights, Format tokens);

struct GemmWeights {
  WeightOperand operands[2];  // as GemmParams::weights
  bool one_matrix = true;
  bool converted = false;  // by a launch of this plan, into scratch
  WeightSource source = WeightSource::kStrided;
  int group_size = 0;      // as GemmKind's
  int side_alignment = 1;  // likewise
  int row_runs = 1;        // see regrouped_row()
  int32_t leading_columns = 0;

  const Matrix& matrix() const { return operands[0].matrix; }
};

// `gate` is null if ungated. Weights that the kernel cannot read are converted on every call.
GemmWeights plan_weights(Plan& plan, const Projection* gate, const Projection& up, Format element);

void describe_weights(const GemmWeights& weights, GemmParams& params);
// For Hopper's copy engine.
std::vector<MapField> weight_maps(const GemmWeights& weights, const GemmGeometry& geometry,
                                  bool fetches_lines);

}  // namespace narrowmm::cuda
