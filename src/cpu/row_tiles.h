// Turns any kind of batches into tiles of output rows, whatever the counts and tables hold.
#pragma once

#include <algorithm>
#include <atomic>

#include "cpu/parallel.h"
#include "narrowmm/gemm.h"

namespace narrowmm::cpu {

inline constexpr int kTileRows = 48;

struct RowTile {
  static constexpr int64_t kSpare = -1;

  int64_t batch = 0;         // whose weights the rows meet, or kSpare for rows to be zeroed
  int64_t matrix_batch = 0;  // of the output
  int64_t batch_start = 0;   // the batch's first row
  int64_t first_row = 0;
  int rows = 0;
};

// Calls visit(tile) for the tiles of `out`, in order. No two share a row.
template <class Visitor>
void walk_tiles(const Batches& batches, int64_t batch_count, const Matrix& out,
                const Visitor& visit) {
  const auto cut = [&](int64_t batch, int64_t matrix_batch, int64_t first, int64_t end) {
    for (int64_t row = first; row < end; row += kTileRows) {
      const auto rows = static_cast<int>(std::min<int64_t>(kTileRows, end - row));
      visit(RowTile{batch, matrix_batch, first, row, rows});
    }
  };
  const auto rows_of = [&](int64_t batch, int64_t room) {
    if (batches.kind == BatchKind::kUniform) return room;
    const int32_t* counts = batches.rows != nullptr ? batches.rows : batches.host_rows;
    return std::clamp<int64_t>(counts[batch], 0, room);
  };

  if (batches.kind == BatchKind::kRagged) {
    int64_t first = 0;
    for (int64_t batch = 0; batch < batch_count; ++batch) {
      const int64_t end = first + rows_of(batch, out.rows - first);
      cut(batch, 0, first, end);
      first = std::min(round_up(end, batches.row_alignment), out.rows);
      if (batches.zero_spare_rows) cut(RowTile::kSpare, 0, end, first);
    }
    if (batches.zero_spare_rows) cut(RowTile::kSpare, 0, first, out.rows);
  } else if (batches.kind == BatchKind::kTiles) {
    // Neighbours of one batch are joined, so that they decode its weights once.
    int64_t batch = 0;
    int64_t first = 0;
    int64_t end = 0;
    for (int64_t i = 0; i < std::min(*batches.live_tiles, batches.max_tiles); ++i) {
      const int64_t start = i * batches.tile_rows;
      if (batches.tile_batch[i] < 0 || batches.tile_batch[i] >= batch_count) continue;
      if (batches.tile_batch[i] != batch || start != end) {
        cut(batch, 0, first, end);
        batch = batches.tile_batch[i];
        first = start;
      }
      end = std::min(
          {std::max<int64_t>(batches.tile_limit[i], start), start + batches.tile_rows, out.rows});
    }
    cut(batch, 0, first, end);
  } else {
    for (int64_t batch = 0; batch < out.batches; ++batch) {
      cut(batch, batch, 0, rows_of(batch, out.rows));
    }
  }
}

// Calls body(tile, part) for each of `parts` parts of each tile, in parallel. Every thread walks
// all the tiles and stops at the tasks that it drew, so the tiles need no list.
template <class Body>
void parallel_for_tiles(const Batches& batches, int64_t batch_count, const Matrix& out,
                        int64_t parts, bool is_large, const Body& body) {
  std::atomic<int64_t> next_task = 0;
#pragma omp parallel if (is_large)
  {
    int64_t task = next_task++;
    int64_t passed = 0;
    walk_tiles(batches, batch_count, out, [&](const RowTile& tile) {
      for (; task < passed + parts; task = next_task++) body(tile, task - passed);
      passed += parts;
    });
  }
}

// Calls body(tile, row) for each row of `out` that is in a tile, in parallel.
template <class Body>
void parallel_for_live_rows(const Batches& batches, int64_t batch_count, const Matrix& out,
                            const Body& body) {
  const bool is_large = out.batches * out.rows * out.columns >= kLeastParallelElements;
  parallel_for_tiles(batches, batch_count, out, 1, is_large, [&](const RowTile& tile, int64_t) {
    for (int i = 0; i < tile.rows; ++i) body(tile, tile.first_row + i);
  });
}

}  // namespace narrowmm::cpu
