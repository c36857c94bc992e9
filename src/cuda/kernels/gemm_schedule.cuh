// Which tiles a block computes. Every warp walks the same list, with no communication.
#pragma once

#include "cuda/kernels/gemm_traits.cuh"

namespace narrowmm {

struct Work {
  int batch;
  int first_token;  // an output row
  int tokens;
  int channel_tile;
  bool reads_weights_once;  // no other tile needs these weights
};

// The view row behind a tile's row. Rows past the end repeat the last one, and are not stored.
template <class G>
int weight_row(const GemmParams& params, const Work& work, int tile_row) {
  return min(work.channel_tile * G::kChannels + int(uint32_t(tile_row) % G::kChannels),
             static_cast<int>(params.weights[0].matrix.rows) - 1);
}

// Tiles are numbered by group, then channel tile, then token tile, so that the blocks that share
// weights run side by side. Clusters take them in turn.
template <class G>
class TileSchedule {
 public:
  explicit TileSchedule(const GemmParams& params)
      : params_(params), index_(blockIdx.x / G::kSplit), stride_(gridDim.x / G::kSplit) {
    const TileTable& table = params.tiles;
    total_ = table.entries == nullptr ? table.capacity : __ldcg(table.count);
    fetch();
    total_ *= params.channel_tiles;
    // Use no more clusters than the number of rounds needs: a short last round cannot fill DRAM.
    if (total_ > stride_) {
      const uint32_t rounds = (total_ + stride_ - 1) / stride_;
      stride_ = (total_ + rounds - 1) / rounds;
      if (index_ >= stride_) index_ = total_;
    }
  }

  bool done() const { return index_ >= total_; }

  Work work() const {
    constexpr uint32_t kGrain = 8;
    const uint32_t tiles = (entry_.rows + G::kTokens - 1) / G::kTokens;
    const uint32_t first = index_ / params_.channel_tiles - entry_.index;
    const uint32_t within = index_ - first * params_.channel_tiles;
    if (tiles == 1) return {entry_.batch, entry_.first_row, entry_.rows, int(within), true};
    const int share = (entry_.rows + tiles * kGrain - 1) / (tiles * kGrain) * kGrain;
    const int skipped = within % tiles * share;
    return {entry_.batch, entry_.first_row + skipped, min(share, entry_.rows - skipped),
            int(within / tiles), false};
  }

  // Starts loading the next tile's entry; nothing waits for it until work().
  void advance() {
    index_ += stride_;
    if (!done()) fetch();
  }

 private:
  void fetch() {
    const uint32_t tile = index_ / params_.channel_tiles;
    if (params_.tiles.entries != nullptr) {
      const int4 e = __ldcg(reinterpret_cast<const int4*>(params_.tiles.entries) + tile);
      entry_ = {e.x, e.y, e.z, e.w};
      return;
    }
    constexpr int kGroupRows = kGroupTiles * G::kTokens;
    const uint32_t per_batch = (params_.uniform_rows + G::kTokens - 1) / G::kTokens;
    const int first_row = tile % per_batch / kGroupTiles * kGroupRows;
    entry_ = {int(tile / per_batch), first_row, min(kGroupRows, params_.uniform_rows - first_row),
              int(tile % per_batch % kGroupTiles)};
  }

  const GemmParams& params_;
  uint32_t index_;
  uint32_t stride_;
  uint32_t total_;
  TileEntry entry_;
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
