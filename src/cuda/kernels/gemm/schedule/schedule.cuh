// A tile of the output, and a hand of them: the tiles that a block was dealt at one time.
#pragma once

#include "cuda/kernels/gemm/traits.cuh"
#include "cuda/kernels/ptx/memory.cuh"

namespace narrowmm {

struct Work {
  int batch;
  int first_token;  // an output row
  int tokens;
  int channel_tile;
  bool reads_weights_once;      // no other tile needs these weights
  bool shares_weights = false;  // with the tile that the block's partner has meanwhile
};

// The view row behind a tile's row. Rows past the end repeat the last one, and are not stored.
template <class G>
int weight_row(const GemmParams& params, const Work& work, int tile_row) {
  return min(work.channel_tile * G::kChannels + int(uint32_t(tile_row) % G::kChannels),
             static_cast<int>(params.weights[0].matrix.rows) - 1);
}

// A warp's place in a hand, which lies in shared memory and ends with zeros.
class Hand {
 public:
  static constexpr int kTileBytes = 16;

  static uint4 pack(const Work& work, uint32_t table_entry) {
    static_assert(kMostChannelTiles == 1 << (32 - kChannelTileShift));
    return {uint32_t(work.batch), uint32_t(work.first_token),
            uint32_t(work.channel_tile) << kChannelTileShift | work.tokens << 1 |
                work.reads_weights_once,
            table_entry << 1 | work.shares_weights};
  }

  explicit Hand(uint32_t address) : at_(address) {}

  bool done() const { return __shfl_sync(~0U, ptx::load_shared<4>(at_ + 8), 0) == 0; }
  void advance() { at_ += kTileBytes; }

  // The shuffles tell the compiler that the warp agrees.
  Work work() const {
    const uint4 tile = ptx::load_shared16(at_);
    const uint32_t packed = __shfl_sync(~0U, tile.z, 0);
    return {int(__shfl_sync(~0U, tile.x, 0)),
            int(__shfl_sync(~0U, tile.y, 0)),
            int(packed >> 1 & 511),
            int(packed >> kChannelTileShift),
            (packed & 1) != 0,
            (tile.w & 1) != 0};
  }

  // The table entry of lane i's tile, the i-th of a hand that has not advanced; or null.
  TileEntry* lane_entry(const TileTable& table) const {
    const uint4 tile = ptx::load_shared16(at_ + min(Thread().lane, kMostHandTiles) * kTileBytes);
    return tile.z == 0 ? nullptr : table.entries + tile.w / 2;
  }

 private:
  static constexpr int kChannelTileShift = 10;

  uint32_t at_;
};

// This block's share of a tile's chunks, in whole stages but for the matrix's last.
template <class G>
struct ChunkRange {
  explicit ChunkRange(const GemmParams& params) {
    const int stages = (params.chunks + G::kChunks - 1) / G::kChunks;
    const int rank = blockIdx.x % G::kSplit;
    begin = stages * rank / G::kSplit * G::kChunks;
    end = G::kSplit == 1 ? params.chunks
                         : min(stages * (rank + 1) / G::kSplit * G::kChunks, params.chunks);
  }

  int begin;
  int end;
};

}  // namespace narrowmm
