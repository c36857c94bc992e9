// The steps of quantising, on the calling thread, for callers that choose the rows and the global
// scales themselves. `in` is FP32, BF16 or FP16.
#pragma once

#include "numerics/formats/trait.h"

namespace narrowmm::cpu {

// The global scale that `format` takes for this row alone.
formats::GlobalScale measure_row(const Matrix& in, int64_t batch, int64_t row, Format format);

// Quantises `rows` rows that share their block scales: one row, unless blocks span rows.
void quantize_rows(const Matrix& in, const Matrix& out, int64_t batch, int64_t first_row,
                   int64_t rows, formats::GlobalScale global);

}  // namespace narrowmm::cpu
