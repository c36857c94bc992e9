// The largest problems that the library takes, on either backend. docs/support.md lists them.
#pragma once

#include <cstdint>

namespace narrowmm {

// Kernels index rows, over all batches, and slots in 32 bits, and round them up to whole tiles.
inline constexpr int64_t kMaxRows = (int64_t{1} << 31) - (1 << 16);
inline constexpr int64_t kMaxColumns = int64_t{1} << 24;
// Of a GEMM's K. Tensor cores cut off what they add to a sum, so with terms of one sign the error
// grows with K; past this it would leave the documented bounds.
inline constexpr int64_t kMaxDepth = int64_t{1} << 17;
inline constexpr int64_t kMaxBatches = 65535;  // of a GEMM
inline constexpr int kMaxExperts = 4096;
inline constexpr int kMaxTopK = 32;
inline constexpr int kMaxSharedExperts = 32;
inline constexpr int kMaxTileRows = 65536;

}  // namespace narrowmm
