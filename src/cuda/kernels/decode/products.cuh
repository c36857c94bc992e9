// A tile's 8 rows by up to four vectors, on tensor cores that take 16 rows by 8 columns.
//
// The MMA's rows r and 8 + r are two halves of the columns of weight row r. Its columns 2m and
// 2m + 1 are the matching halves of vector m. Lane 4r + m so finds both parts of the product of row
// r and vector m among its own four sums. The other two mix the halves, and are dropped.
#pragma once

#include "cuda/kernels/ptx/mma.cuh"

namespace narrowmm::stages::decode {

inline constexpr int kVectorLineBytes = 128;

// One half of a word, in a form that costs a conversion no shift.
inline uint16_t half_of(uint32_t word, int half) {
  uint16_t halves[2];
  asm("mov.b32 {%0, %1}, %2;" : "=h"(halves[0]), "=h"(halves[1]) : "r"(word));
  return halves[half];
}

// With two chains, an MMA need not wait for the last.
template <Format kElement, int kChains = 2>
class Products {
 public:
  // Eight of this lane's weights for each half. Their partners are the 16 bytes that lane
  // 4 * half + lane % 4 reads from a line of the vector.
  void add(const uint32_t (&low)[4], const uint32_t (&high)[4], uint32_t partners) {
    const uint4 values = ptx::load_shared16(partners);
    const uint32_t first[] = {low[0], high[0], low[1], high[1]};
    const uint32_t second[] = {low[2], high[2], low[3], high[3]};
    ptx::mma<kElement>(sums_[0], first, values.x, values.y);
    ptx::mma<kElement>(sums_[kChains - 1], second, values.z, values.w);
  }

  float sum() const { return (sums_[0][0] + sums_[0][3]) + (sums_[1][0] + sums_[1][3]); }
  float sum_of_half(int half) const {
    return kChains == 1 ? sums_[0][3 * half] : sums_[0][3 * half] + sums_[1][3 * half];
  }

 private:
  float sums_[2][4] = {};
};

}  // namespace narrowmm::stages::decode
