// Writes the tile table that a GEMM schedules from.
#pragma once

#include "cuda/kernels/common/collectives.cuh"
#include "cuda/kernels/common/operands.h"

namespace narrowmm::stages {

inline int tiles_for(int rows, int token_tile) {
  if (rows <= token_tile) return rows > 0;
  return (static_cast<unsigned>(rows) - 1) / token_tile + 1;
}

// Writes entries first, first + step, ... of one batch's run of rows. A run too long for one group
// is cut into groups of nearly equal size.
inline void write_tiles(TileEntry* entries, int batch, int first_row, int rows, int token_tile,
                        int first = 0, int step = 1) {
  const int tiles = tiles_for(rows, token_tile);
  if (tiles <= kGroupTiles) {
#pragma unroll 1
    for (int i = first; i < tiles; i += step) entries[i] = TileEntry::of(batch, first_row, rows, i);
    return;
  }
  const int group_tiles = tiles_for(tiles, tiles_for(tiles, kGroupTiles));
#pragma unroll 1
  for (int i = first; i < tiles; i += step) {
    const int index = i % group_tiles;
    const int skipped = (i - index) * token_tile;
    entries[i] = TileEntry::of(batch, first_row + skipped,
                               at_most(rows - skipped, group_tiles * token_tile), index);
  }
}

// Assigning {} can compile to a copy from a constant in global memory, which is seldom cached.
inline void clear_entry(TileEntry& entry) { reinterpret_cast<uint4&>(entry) = {0, 0, 0, 0}; }

// Thread `thread` of `threads` helps to write the count and to clear the unused entries.
inline void close_table(const TileTable& table, int count, int thread, int threads) {
  if (thread == 0) *table.header = {count, {}};
#pragma unroll 1
  for (int i = count + thread; i < table.capacity; i += threads) clear_entry(table.entries[i]);
}

}  // namespace narrowmm::stages
