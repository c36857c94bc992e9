// Which tiles a ticket stands for. Shared by host and device.
//
// Tiles are laid out in rounds of one for each cluster. A ticket is worth one place in several
// consecutive rounds: half of the rounds that are left, within given bounds, so that there are few
// tickets and the last ones even out the blocks' times. Every tile belongs to one ticket, and a
// later ticket's first tile comes later.
#pragma once

#include "numerics/arithmetic.h"

namespace narrowmm {

inline constexpr uint32_t kMostHandTiles = 12;

struct Rounds {
  // A short last round cannot fill DRAM. `even` avoids it, with no more clusters than the number of
  // rounds needs; blocks that draw their tickets drift apart, and do better without.
  constexpr Rounds(uint32_t all_tiles, uint32_t clusters, bool even)
      : tiles(all_tiles), width(clusters) {
    if (tiles <= width) return;
    count = (tiles + width - 1) / width;
    if (even) width = (tiles + count - 1) / count;
  }

  struct Span {
    uint32_t first_tile;  // the others follow `width` apart, up to the last tile
    uint32_t rounds;      // 0 if nothing is left
  };

  constexpr Span of_ticket(uint32_t ticket, uint32_t least_rounds, uint32_t most_rounds) const {
    const auto share = [&](uint32_t round) {
      const uint32_t left = count - round;
      return formats::at_most(formats::at_least((left + 1) / 2, least_rounds),
                              formats::at_most(left, most_rounds));
    };
    if (ticket < width) return {ticket, share(0)};
    uint32_t turn = ticket / width;
    const uint32_t full_hands = formats::at_most(turn, (count - 1) / most_rounds);
    uint32_t round = formats::at_least(full_hands, 1U) * most_rounds - most_rounds;
    for (turn -= round / most_rounds; turn > 0 && round < count; --turn) round += share(round);
    return {round * width + ticket % width, share(round)};
  }

  uint32_t tiles;
  uint32_t width;
  uint32_t count = 1;
};

}  // namespace narrowmm
