// The GEMM kernel's index arithmetic, on the host.
#include <gtest/gtest.h>

#include <algorithm>
#include <vector>

#include "cuda/kernels/gemm/schedule/rounds.h"
#include "cuda/kernels/gemm/variant.h"
#include "numerics/addressing.h"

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

TEST(GemmGeometry, EightNeighbouringShuffledRowsLandInDifferentBanks) {
  for (const auto& [first, step] : {std::pair{0, 1}, {0, 2}, {1, 2}}) {
    const RowMap map{.first = first, .step = step, .shuffle = 32};
    for (int begin = 0; begin < 64; begin += 8) {
      unsigned places = 0;
      for (int row = begin; row < begin + 8; ++row) {
        places |= 1U << regrouped_row(formats::stored_row(map, row), row_runs(step)) % 8;
      }
      EXPECT_EQ(places, 255U) << "step " << step << ", rows from " << begin;
    }
  }
}

// Follows the tickets up to the first that has no tile, as a block does.
void expect_each_tile_once(const Rounds& rounds, uint32_t least, uint32_t most) {
  std::vector<int> dealt(rounds.tiles);
  const auto is_empty = [&](Rounds::Span span) {
    return span.rounds == 0 || span.first_tile >= rounds.tiles;
  };
  uint32_t ticket = 0;
  for (; !is_empty(rounds.of_ticket(ticket, least, most)); ++ticket) {
    const Rounds::Span span = rounds.of_ticket(ticket, least, most);
    ASSERT_LE(span.rounds, most);
    for (uint32_t i = 0; i < span.rounds && span.first_tile + i * rounds.width < rounds.tiles;
         ++i) {
      ++dealt[span.first_tile + i * rounds.width];
    }
  }
  ASSERT_EQ(std::ranges::count(dealt, 1), rounds.tiles);
  for (uint32_t later = 0; later <= 2 * rounds.width; ++later) {
    ASSERT_TRUE(is_empty(rounds.of_ticket(ticket + later, least, most)));
  }
}

TEST(Rounds, TicketsCoverEveryTileOnce) {
  for (const uint32_t clusters : {1, 3, 132}) {
    for (uint32_t tiles = 0; tiles < 70 * clusters; tiles += 1 + clusters / 8) {
      for (const auto& [least, most] : {std::pair{1, 12},
                                        {2, 12},
                                        {5, 12},
                                        {12, 12},
                                        {16, 12},
                                        {1, 1},
                                        {1, 2},
                                        {4, 3},
                                        {2, 4}}) {
        SCOPED_TRACE(testing::Message() << tiles << " tiles, " << clusters << " clusters, hands of "
                                        << least << " to " << most);
        expect_each_tile_once(Rounds(tiles, clusters, false), least, most);
        expect_each_tile_once(Rounds(tiles, clusters, true), least, most);
      }
    }
  }
}

TEST(Rounds, HandsShrinkByHalves) {
  const Rounds rounds(20 * 132, 132, false);
  std::vector<uint32_t> sizes;
  for (uint32_t turn = 0; turn < 6; ++turn)
    sizes.push_back(rounds.of_ticket(turn * 132, 1, kMostHandTiles).rounds);
  EXPECT_EQ(sizes, (std::vector<uint32_t>{10, 5, 3, 1, 1, 0}));
}

}  // namespace
}  // namespace narrowmm
