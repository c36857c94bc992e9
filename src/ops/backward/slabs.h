// Multiplies a gradient by weights of any format, a slab of them at a time.
#pragma once

#include "cpu/arena.h"
#include "cpu/backward.h"
#include "cuda/plan/backward.h"
#include "narrowmm/gemm.h"

namespace narrowmm::ops {

template <class Step>
void run_step(const Context& context, const Step& step, Workspace workspace = {}) {
  if (context.backend == Backend::kCpu) return cpu::run_step(step);
  cuda::plan_step(context, step).run(workspace);
}

// BF16, with rows that a GEMM reads in place. An arena only counts bytes, so it serves a GPU too.
Matrix take_aligned(cpu::Arena& arena, int64_t batches, int64_t rows, int64_t columns);

// What `asked`, a call's slab_bytes, stands for with these weights.
int64_t slab_budget(int32_t asked, const Projection& gate, const Projection& up);

// A slab is some whole matrices or, if one is too large, some of its columns.
class Slabs {
 public:
  // `whole` is the product with all the weights, less its slab. The columns of its x meet the rows
  // of the gate, if there is one, and then the first rows of `up`.
  Slabs(const Context& context, const Projection& gate, const Projection& up,
        const SlabProduct& whole, int64_t budget_bytes);

  int64_t workspace_bytes() const;
  void multiply(Workspace workspace) const;

 private:
  // Calls visit(the slab's product, its first column), with `memory` as the slab.
  template <class Visitor>
  void for_each_slab(const Matrix& memory, const Visitor& visit) const;
  int64_t backend_bytes(const Matrix& memory) const;

  const Context& context_;
  Projection gate_;
  Projection up_;
  SlabProduct whole_;
  int64_t batches_;  // of a slab
  int64_t columns_;
};

}  // namespace narrowmm::ops
