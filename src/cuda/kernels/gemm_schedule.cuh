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
//
// Each lane looks up one of the block's next 32 tiles, so that the loads and divisions are not paid
// per tile.
template <class G>
class TileSchedule {
 public:
  explicit TileSchedule(const GemmParams& params)
      : params_(params), stride_(gridDim.x / G::kSplit) {
    const TileTable& table = params.tiles;
    const uint32_t token_tiles = table.entries == nullptr ? table.capacity : __ldcg(table.count);
    TileEntry entry = fetch();
    const uint32_t total = token_tiles * params.channel_tiles;
    turns_ = cluster() < total ? 1 : 0;
    if (total > stride_) {
      // Use no more clusters than the number of rounds needs: a short last round cannot fill DRAM.
      const uint32_t rounds = (total + stride_ - 1) / stride_;
      stride_ = (total + rounds - 1) / rounds;
      entry = fetch();
      turns_ =
          cluster() >= stride_ ? 0 : rounds - (cluster() + (rounds - 1) * stride_ >= total ? 1 : 0);
    }
    resolve(entry);
  }

  bool done() const { return turn_ >= turns_; }

  Work work() const {
    const uint32_t packed = __shfl_sync(~0U, packed_, turn_ % 32);
    return {__shfl_sync(~0U, batch_, turn_ % 32), __shfl_sync(~0U, first_token_, turn_ % 32),
            int(packed >> 1 & 511), int(packed >> kChannelTileShift), (packed & 1) != 0};
  }

  void advance() {
    if (++turn_ % 32 == 0 && !done()) resolve(fetch());
  }

 private:
  static constexpr int kChannelTileShift = 10;
  static_assert(G::kTokens < 512 && kMostChannelTiles == 1 << (32 - kChannelTileShift));

  static uint32_t cluster() { return blockIdx.x / G::kSplit; }
  uint32_t lane_turn() const { return turn_ + Thread().lane; }
  uint32_t lane_index() const { return cluster() + lane_turn() * stride_; }

  TileEntry fetch() const {
    const uint32_t tile = min(lane_index() / params_.channel_tiles, params_.tiles.capacity - 1U);
    if (params_.tiles.entries != nullptr) {
      const int4 e = __ldcg(reinterpret_cast<const int4*>(params_.tiles.entries) + tile);
      return {e.x, e.y, e.z, e.w};
    }
    constexpr int kGroupRows = kGroupTiles * G::kTokens;
    const uint32_t per_batch = (params_.uniform_rows + G::kTokens - 1) / G::kTokens;
    const int first_row = tile % per_batch / kGroupTiles * kGroupRows;
    return {int(tile / per_batch), first_row, min(kGroupRows, params_.uniform_rows - first_row),
            int(tile % per_batch % kGroupTiles)};
  }

  // A group's rows are spread evenly over its tiles, in eights.
  void resolve(const TileEntry& entry) {
    const uint32_t index = lane_index();
    const uint32_t first = index / params_.channel_tiles - entry.index;
    const uint32_t within = index - first * params_.channel_tiles;
    batch_ = entry.batch;
    first_token_ = entry.first_row;
    packed_ = within << kChannelTileShift | entry.rows << 1 | 1;
    if (lane_turn() < turns_ && entry.rows > G::kTokens) {
      const uint32_t tiles = (entry.rows + G::kTokens - 1) / G::kTokens;
      const int share = (entry.rows + tiles * 8 - 1) / (tiles * 8) * 8;
      const int skipped = within % tiles * share;
      first_token_ += skipped;
      packed_ = within / tiles << kChannelTileShift | min(share, entry.rows - skipped) << 1;
    }
  }

  const GemmParams& params_;
  uint32_t stride_;
  uint32_t turns_;
  uint32_t turn_ = 0;
  int batch_;
  int first_token_;
  uint32_t packed_;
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
