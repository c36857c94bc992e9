// The GEMM of a backward, as both backends take it.
#pragma once

#include "narrowmm/matrix.h"

namespace narrowmm {

// out = x * slab^T for each batch of the slab, with x and the slab in BF16.
struct SlabProduct {
  Matrix x;
  Matrix slab;
  Matrix out;
  bool batch_invariant = false;

  // With tokens, x and out are single matrices. The rows of out are sorted by expert, of which the
  // slab holds those from first_batch. Its other rows are not written.
  const int32_t* counts = nullptr;
  const int32_t* route = nullptr;  // row of out -> row of x
  int32_t first_batch = 0;
  int64_t tokens = 0;  // each of which goes to each expert with `chance`
  double chance = 1;

  // Not told by `counts`, which is null while a workspace is sized.
  bool is_grouped() const { return tokens != 0; }
};

}  // namespace narrowmm
