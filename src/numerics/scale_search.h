// Lowers the squared error of a quantised 4-bit block by trying scales near the one that it has.
#pragma once

#include "numerics/addressing.h"

namespace narrowmm::formats {

// One scale block of `out`, which already holds `in` quantised. Both are row-major, and In is the
// trait of `in`.
template <class F, class In>
class BlockSearch {
 public:
  BlockSearch(const Matrix& in, const Matrix& out, int64_t batch, int64_t row, int64_t block)
      : global_(read_global_scale(out, batch)) {
    const int64_t start = block * group_size<F>(out) - out.column_phase;
    const int64_t first = at_least<int64_t>(start, 0);
    count_ = static_cast<int>(at_most(start + group_size<F>(out), out.columns) - first);
    values_ = static_cast<const uint8_t*>(in.data) +
              code_offset_bits(in, In::kBits, batch, row, first) / 8;
    codes_ =
        static_cast<uint8_t*>(out.data) + code_offset_bits(out, F::kBits, batch, row, first) / 8;
    scale_ =
        static_cast<typename F::Scale::Storage*>(out.scales) + scale_offset(out, batch, row, block);
  }

  // A block of zeros, or with a value that is not finite, stays as it is.
  void run() const {
    const int own = *scale_;
    if (!is_usable(own)) return;
    const float unit = divide(1.0F, step_of(own));
    int best = own;
    uint64_t least = error_of(own, unit);
    for (int offset = F::kSearch.first; offset <= F::kSearch.last; offset += F::kSearch.step) {
      if (offset == 0 || !is_usable(own + offset)) continue;
      const uint64_t error = error_of(own + offset, unit);
      if (error < least) best = own + offset;
      least = at_most(least, error);
    }
    store_code<typename F::Scale>(scale_, 0, best);
    const BlockScale block{0, divide(1.0F, step_of(best))};
    for (int i = 0; i < count_; i += 2) {
      codes_[i / 2] =
          static_cast<uint8_t>(F::encode(value(i), block) | F::encode(value(i + 1), block) << 4);
    }
  }

 private:
  static_assert(F::kBits == 4 && F::kGroupRows == 1);

  float value(int i) const { return In::decode(load_code<typename In::Element>(values_, i)); }
  float step_of(int scale) const { return multiply(F::Scale::decode(scale), global_); }

  // Neither the step's reciprocal nor any code times the step overflows.
  bool is_usable(int scale) const {
    return scale > 0 && scale < 1 << F::Scale::kBits && step_of(scale) >= 0x1p-126F &&
           step_of(scale) < 0x1p124F;
  }

  // In 2^-20 of the square of 1 / `unit`. Whole numbers give one sum in any order, on any backend.
  uint64_t error_of(int scale, float unit) const {
    const float step = step_of(scale);
    const BlockScale block{0, divide(1.0F, step)};
    uint64_t sum = 0;
    for (int i = 0; i < count_; ++i) {
      const float x = value(i);
      const float miss = multiply(multiply_add(-F::decode(F::encode(x, block)), step, x), unit);
      const uint32_t square = at_most(to_bits(multiply(miss, miss)), to_bits(0x1p10F));
      sum += static_cast<int32_t>(multiply(from_bits(square), 0x1p20F));
    }
    return sum;
  }

  float global_;
  int count_ = 0;
  const uint8_t* values_ = nullptr;
  uint8_t* codes_ = nullptr;
  typename F::Scale::Storage* scale_ = nullptr;
};

}  // namespace narrowmm::formats
