// The GEMM kernel's index arithmetic, on the host.
#include <gtest/gtest.h>

#include "cuda/kernels/gemm_variant.h"
#include "formats/addressing.h"

namespace narrowmm {
namespace {

TEST(GemmGeometry, EachChunkOfAShardFindsItsScale) {
  constexpr int kGroup = formats::Fp8Block::kGroupSize;
  for (int phase = 0; phase < 3 * kGroup; phase += 16) {
    const Matrix shard{.format = Format::kFp8Block, .columns = 512, .column_phase = phase};
    for (int column = 0; column < shard.columns; ++column) {
      const int chunk_start = (column + phase % kGroup) / 64 * 64;
      ASSERT_EQ(scale_at_position(chunk_start, phase, kGroup),
                formats::scale_column_of<formats::Fp8Block>(shard, column))
          << "phase " << phase << ", column " << column;
    }
  }
}

}  // namespace
}  // namespace narrowmm
