// Whether a packed INT4 row may be rounded to BF16.
//
// A weight's rounding error grows with its size. Where the weights of a group lean to one side,
// much of that size is their common mean, which a token can cancel while the errors remain. A row
// is lopsided if those means are a large share of it. Trained rows have about 1/32, as random ones.
#pragma once

#include "numerics/addressing.h"
#include "numerics/packed_layout.h"

namespace narrowmm::formats {

template <class F>
constexpr bool may_be_lopsided(Layout layout) {
  return F::kDecodeRounds && layout == Layout::kPacked16;
}

// Sums of squares, over runs of 32 weights.
struct Balance {
  static constexpr double kMostShare = 0.2;

  // A run that has padding is left out.
  template <class F>
  void add_run(const Matrix& matrix, const PackedRow<F>& row, int64_t run) {
    const int64_t first = run * 32 - packed::leading_columns(matrix.column_phase);
    if (first < 0 || first + 32 > matrix.columns) return;
    const int zero = 8 + static_cast<int8_t>(row.zero_point_code(run));
    int sum = 0;
    int squares = 0;
    for (int lane = 0; lane < 4; ++lane) {
      const uint32_t word = *row.word(run, lane);
      for (int i = 0; i < 8; ++i) {
        const int value = static_cast<int>(word >> 4 * i & 15) - zero;
        sum += value;
        squares += value * value;
      }
    }
    const double scale = F::Scale::decode(row.scale_code(run, Layout::kPacked16));
    of_means += scale * scale * (sum * sum) / 32;
    of_weights += scale * scale * squares;
  }

  bool is_lopsided() const { return of_means > kMostShare * of_weights; }

  double of_means = 0;
  double of_weights = 0;
};

}  // namespace narrowmm::formats
