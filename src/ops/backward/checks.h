// What the backwards of a GEMM and of a layer check alike.
#pragma once

#include "narrowmm/gemm.h"
#include "ops/views.h"

namespace narrowmm::ops {

// A float matrix of this shape.
inline void check_floats(Name name, const Matrix& matrix, int64_t batches, int64_t rows,
                         int64_t columns, const char* why) {
  check_float_view(name, matrix);
  check_shape(name, matrix, batches, rows, columns, why);
}

inline void check_bf16(Name name, const Matrix& matrix) {
  if (matrix.format == Format::kBf16) return;
  refuse(name.function, "{} is {}, expected bf16", name.argument, name_of(matrix.format));
}

inline void check_not_flat(Name name, const Matrix& weights) {
  if (weights.rows != 0 && weights.columns != 0) return;
  refuse(name.function, "{} has shape {}, expected rows and columns", name.argument,
         shape_of(weights));
}

}  // namespace narrowmm::ops
