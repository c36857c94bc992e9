// The order of experts. Ranks have the same bits on every backend, so ids agree.
#pragma once

#include "numerics/arithmetic.h"

namespace narrowmm::formats {

inline constexpr uint32_t kMaskedKey = 0;
inline constexpr uint32_t kNanKey = 1;

// Orders like the score, with -0 equal to 0 and NaN below -Inf.
inline uint32_t order_key(float score) {
  if (is_nan(score)) return kNanKey;
  return score < 0 ? ~to_bits(score) : to_bits(score) | kSignBit;
}

inline float score_of_key(uint32_t key) {
  if (key <= kNanKey) return from_bits(kNanBits);
  return from_bits((key & kSignBit) != 0 ? key & ~kSignBit : ~key);
}

// Distinct for each index and never 0. Of equal keys, the lower index has the larger rank.
constexpr uint64_t rank(uint32_t key, int32_t index) {
  return static_cast<uint64_t>(key) << 32 | ~static_cast<uint32_t>(index);
}
constexpr int32_t index_of_rank(uint64_t rank) {
  return static_cast<int32_t>(~static_cast<uint32_t>(rank));
}

}  // namespace narrowmm::formats
