// Deals a block its tiles. One loading warp works out a hand and leaves it in shared memory, where
// every warp collects it.
//
// Tiles are numbered by group, then channel tile, then token tile, so that the blocks that share
// weights run side by side. Paired blocks draw no tickets and have an even number of channel tiles,
// so they always have tiles 2n and 2n + 1, of one group.
#pragma once

#include "cuda/kernels/gemm/ring.cuh"
#include "cuda/kernels/gemm/schedule/rounds.h"
#include "cuda/kernels/gemm/schedule/schedule.cuh"

namespace narrowmm {

// Two boxes take turns, so that the loading warps can be a hand ahead.
template <class G>
class Mailbox {
 public:
  // Before the block's first sync.
  static void set_up() {
    if (threadIdx.x / 2 != 16) return;
    Mailbox box;
    box.hands_ = threadIdx.x;
    ptx::barrier_init(box.posted(), 32);
    ptx::barrier_init(box.finished(), G::kGeometry.threads);
  }

  uint32_t hands() const { return hands_; }

  // Lane i gives the hand's i-th tile, or zeros.
  void post(uint4 tile) const {
    const uint32_t lane = Thread().lane;
    ptx::barrier_wait(finished(), hands_ / 2 % 2 ^ 1);
    if (lane <= kMostHandTiles) ptx::store_shared16(tiles() + lane * Hand::kTileBytes, tile);
    ptx::barrier_arrive(posted());
  }

  // An empty hand is the last.
  Hand collect() const {
    ptx::barrier_wait(posted(), hands_ / 2 % 2);
    return hand();
  }
  Hand hand() const { return Hand(tiles()); }

  void finish() {
    ptx::barrier_arrive(finished());
    ++hands_;
  }

 private:
  uint32_t posted() const {
    return shared_base() + G::kGeometry.mailbox_at + hands_ % 2 * kMailboxBytes;
  }
  uint32_t finished() const { return posted() + 8; }
  uint32_t tiles() const { return posted() + 16; }

  uint32_t hands_ = 0;
};

// The loading warps' end of the mailbox.
template <class G>
class Dealer {
 public:
  explicit Dealer(const GemmParams& params) : params_(params) {}

  bool is_first_hand() const { return mailbox_.hands() == 0; }
  void finish() { mailbox_.finish(); }

  Hand deal() {
    if (loader_warp<G>() == 0) {
      mailbox_.post(G::kKind.adds_rows ? next_slab_tile() : next_tile());
    }
    return mailbox_.collect();
  }

 private:
  static_assert(G::kTokens < 512);

  uint4 next_tile() {
    const TileTable& table = params_.tiles;
    const uint32_t lane = Thread().lane;
    const uint32_t cluster = blockIdx.x / G::kSplit;
    const uint32_t clusters = gridDim.x / G::kSplit;
    const bool first = is_first_hand();
    if (!first && tiles_ <= clusters) return {};

    // The likeliest entry is fetched beside the count.
    const uint32_t guess = cluster + lane * clusters;
    TileEntry entry{};
    if (first) {
      tiles_ = table.capacity;
      // A layer's later GEMMs read scales and constants without a wait for their predecessor, which
      // alone would drop stale copies from the SM's own cache. Acquiring drops them too, and no
      // warp reads anything before it has this hand.
      entry = fetch(guess, [&] {
        tiles_ = ptx::load_acquiring(reinterpret_cast<const uint32_t*>(&table.header->count));
      });
      tiles_ *= params_.channel_tiles;
    }
    const Rounds rounds(tiles_, clusters, params_.tickets == nullptr && !G::kPaired);
    if (cluster >= rounds.width) return {};
    uint32_t ticket = cluster + mailbox_.hands() * rounds.width;
    // A kernel that starts early has the time to draw its first tickets too.
    if (params_.tickets != nullptr && rounds.count > 1 && (!first || params_.weights_ready)) {
      if (lane == 0)
        ticket = (params_.weights_ready ? 0 : clusters) + atomicAdd(params_.tickets, 1);
      ticket = __shfl_sync(~0U, ticket, 0);
    }
    const Rounds::Span span = rounds.of_ticket(ticket, params_.least_hand, params_.most_hand);
    const uint32_t tile = span.first_tile + lane * rounds.width;
    if (lane >= span.rounds || tile >= tiles_) return {};
    return resolve(tile, first && tile == guess ? entry : fetch(tile, [] {}), params_.channel_tiles,
                   0);
  }

  // The same order within each slab. A hand is consecutive tiles, and a ticket counts them.
  uint4 next_slab_tile() {
    const TileTable& table = params_.tiles;
    const uint32_t lane = Thread().lane;
    if (is_first_hand()) {
      tiles_ = params_.slab_tiles *
               ptx::load_acquiring(reinterpret_cast<const uint32_t*>(&table.header->count));
    }
    const uint32_t slab_size = tiles_;
    const uint32_t all = slab_size / params_.slab_tiles * params_.channel_tiles;
    // Short hands even out the end.
    const uint32_t hand = min(max((all - drawn_) / 2 / gridDim.x, 1U), params_.most_hand);
    uint32_t first = 0;
    if (lane == 0) first = atomicAdd(params_.tickets, hand);
    drawn_ = __shfl_sync(~0U, first, 0);
    if (lane >= hand || drawn_ + lane >= all) return {};
    const uint32_t first_channel_tile = (drawn_ + lane) / slab_size * params_.slab_tiles;
    const uint32_t width = min(params_.slab_tiles, params_.channel_tiles - first_channel_tile);
    const uint32_t tile = (drawn_ + lane) % slab_size;
    const int4 bits = __ldcg(reinterpret_cast<const int4*>(table.entries) + tile / width);
    return resolve(tile, __builtin_bit_cast(TileEntry, bits), width, first_channel_tile);
  }

  // If the entry comes from memory, meanwhile() runs while it is on its way.
  template <class Meanwhile>
  TileEntry fetch(uint32_t tile, Meanwhile meanwhile) const {
    const uint32_t at = min(tile / params_.channel_tiles, params_.tiles.capacity - 1U);
    if (params_.tiles.entries != nullptr) {
      const int4 bits = __ldcg(reinterpret_cast<const int4*>(params_.tiles.entries) + at);
      meanwhile();
      return __builtin_bit_cast(TileEntry, bits);
    }
    constexpr int kGroupRows = kGroupTiles * G::kTokens;
    const uint32_t per_batch = (params_.uniform_rows + G::kTokens - 1) / G::kTokens;
    const int first_row = at % per_batch / kGroupTiles * kGroupRows;
    return TileEntry::of(at / per_batch, first_row,
                         min(kGroupRows, params_.uniform_rows - first_row),
                         at % per_batch % kGroupTiles);
  }

  // A group's rows are spread evenly over its tiles, in the least step of an MMA.
  // `tile` is numbered among the `width` channel tiles from `offset` on.
  uint4 resolve(uint32_t tile, const TileEntry& entry, uint32_t width, uint32_t offset) const {
    const uint32_t first = tile / width - entry.index;
    const uint32_t within = tile - first * width;
    if (entry.rows <= G::kTokens)
      return Hand::pack({entry.batch, entry.first_row, entry.rows, int(offset + within), true},
                        first);
    const uint32_t tiles = (entry.rows + G::kTokens - 1U) / G::kTokens;
    constexpr int kStep = G::kTile.flipped ? kFlippedWarpgroupTokens : 8;
    int share = (entry.rows + tiles * kStep - 1) / (tiles * kStep) * kStep;
    if constexpr (G::kTailTokens != 0) share = min(share, G::kTokens);
    const int skipped = within % tiles * share;
    const bool shares = G::kPaired && within / tiles == (within ^ 1) / tiles;
    return Hand::pack({entry.batch, entry.first_row + skipped, min(share, entry.rows - skipped),
                       int(offset + within / tiles), shares && tiles == 2, shares},
                      first + within % tiles);
  }

  const GemmParams& params_;
  Mailbox<G> mailbox_;
  uint32_t tiles_ = 0;  // of all, or of one slab
  uint32_t drawn_ = 0;  // slabs only: the last ticket
};

}  // namespace narrowmm
