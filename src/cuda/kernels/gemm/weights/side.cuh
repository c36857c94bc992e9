// What lies beside strided weights: their block scales in any layout, or sparse metadata.
//
// Each row's bytes for a stage are copied as the aligned units that cover them, and the reader
// skips the surplus. Where rows are in order and aligned to 16 bytes, they come as boxes like the
// weights. One-byte scales in 128x4 come as whole tiles, by a bulk copy for each 128 stored rows.
// Otherwise the loading threads copy them word by word.
#pragma once

#include "cuda/kernels/gemm/ring.cuh"
#include "cuda/kernels/gemm/schedule/schedule.cuh"
#include "cuda/kernels/ptx/memory.cuh"
#include "numerics/addressing.h"

namespace narrowmm {

template <class G>
struct SideData {
  using F = typename G::Weights;
  static constexpr bool kPresent = G::kGeometry.side_bytes != 0;
  static constexpr bool kInBoxes = G::kGeometry.side_in_boxes;
  static constexpr bool kInTiles = G::kGeometry.side_in_tiles;
  static constexpr bool kInWords = kPresent && !kInBoxes && !kInTiles;
  static constexpr int kUnits = G::kGeometry.side_units;
  static constexpr int kUnitBytes = G::kGeometry.side_unit_bytes;
  // An item is one scale, or one byte of metadata.
  static constexpr int kItemBytes = G::kSparse || !kPresent ? 1 : F::Scale::kBits / 8;
  static constexpr int kItemColumns = G::kSparse || !kPresent ? 8 : G::kKind.group_size;
  static constexpr int kSharing = G::kGeometry.side_sharing;
  static constexpr bool kAligned = G::kKind.side_alignment > 1;

  static const char* row_start(const GemmParams& params, const Work& work, int tile_row) {
    const Matrix& matrix = params.weights[G::projection_of(tile_row)].matrix;
    const int row = weight_row<G>(params, work, tile_row);
    if constexpr (G::kSparse) {
      return reinterpret_cast<const char*>(matrix.metadata) +
             (work.batch * formats::stored_rows(matrix) +
              formats::stored_row(matrix.row_map, row)) *
                 (params.columns / 8);
    } else {
      return static_cast<const char*>(matrix.scales) +
             formats::scale_offset(matrix, work.batch, formats::scale_row_of<F>(matrix, row), 0) *
                 kItemBytes;
    }
  }

  static int first_item(const GemmParams& params, int first_chunk) {
    const uint32_t phase = G::kSparse ? 0 : params.weights[0].matrix.column_phase;
    return scale_at_position(first_chunk * G::kGeometry.chunk_columns, phase, kItemColumns);
  }

  // Bytes from the first copied unit to `item`.
  static int surplus(uint32_t row_address, int item) {
    if (kAligned && G::kGeometry.side_bytes % kUnitBytes == 0) return 0;
    return ((kAligned ? 0 : row_address) + item * kItemBytes) % kUnitBytes;
  }
  static uint32_t low_bits(const char* address) { return reinterpret_cast<uint64_t>(address); }

  // The first byte of a row that a stage's box holds.
  static int first_box_byte(const GemmParams& params, int first_chunk) {
    return first_item(params, first_chunk) * kItemBytes / kUnitBytes * kUnitBytes;
  }

  // The tiles of a stage. The tile's stored rows are consecutive, in one matrix.
  struct Tiles {
    Tiles(const GemmParams& params, const Work& work, int first_chunk) {
      const Matrix& matrix = params.weights[0].matrix;
      const int first_row = work.channel_tile * G::kRows / 128 * 128;
      const int first_unit = first_item(params, first_chunk) / 4;
      const int units = (params.columns + kItemColumns - 1) / kItemColumns / 4;
      runs = min(int(formats::stored_rows(matrix) - first_row + 127) / 128, kMostRuns);
      run_bytes = min(units - first_unit, kUnits) * kScaleTileBytes;
      stride = 128 * matrix.scale_row_stride;
      from = static_cast<const char*>(matrix.scales) + work.batch * matrix.scale_batch_stride +
             first_row * matrix.scale_row_stride + int64_t{first_unit} * kScaleTileBytes;
    }

    int bytes() const { return runs * run_bytes; }

    void load(const Stage<G>& stage) const {
#pragma unroll
      for (int run = 0; run < kMostRuns; ++run) {
        if (run >= runs) break;
        ptx::copy_bulk(stage.side() + run * kUnits * kScaleTileBytes, from + run * stride,
                       run_bytes, stage.full_barrier(), ptx::cache_policy(false));
      }
    }

    static uint32_t offset_of(const GemmParams& params, const Work& work, int tile_row) {
      const RowMap& map = params.weights[G::projection_of(tile_row)].matrix.row_map;
      const uint32_t row =
          work.channel_tile * G::kRows % 128 + formats::stored_row(map, tile_row % G::kChannels);
      return row / 128 * kUnits * kScaleTileBytes + formats::offset_in_128x4(row % 128);
    }

    static constexpr int kMostRuns = (G::kRows + 127) / 128;
    int runs;  // of 128 rows
    int run_bytes;
    int64_t stride;
    const char* from;
  };

  class Loader {
   public:
    Loader(const GemmParams& params, const Work& work) : params_(params) {
      if constexpr (kInWords) {
#pragma unroll
        for (int pass = 0; pass < kPasses; ++pass) {
          starts_[pass] = row_start(params, work, min(line(pass) * kSharing, G::kRows - 1));
          ptx::keep(starts_[pass]);
        }
      }
    }

    void load(const Stage<G>& stage, int first_chunk) const {
      if constexpr (kInWords) {
        const int item = first_item(params_, first_chunk);
        const uint32_t phase = G::kSparse ? 0 : params_.weights[0].matrix.column_phase;
        const int items = (params_.columns + phase + kItemColumns - 1) / kItemColumns;
#pragma unroll
        for (int pass = 0; pass < kPasses; ++pass) {
          const int first = item - surplus(low_bits(starts_[pass]), item) / kItemBytes;
          const uint32_t to = stage.side() + line(pass) * kUnits * kUnitBytes;
          const bool wanted = kLines % G::kLoaderThreads == 0 || line(pass) < kLines;
#pragma unroll
          for (int unit = 0; unit < kUnits; ++unit) {
            const int at = first + unit * (kUnitBytes / kItemBytes);
            const char* from = starts_[pass] + offset(at) * kItemBytes;
            if constexpr (kUnitBytes == kItemBytes) {
              ptx::copy_async_if<4>(to + unit * 4, from, wanted, at < items);
            } else if (wanted) {
              ptx::copy_async<kUnitBytes>(to + unit * kUnitBytes, from,
                                          min(max(items - at, 0) * kItemBytes, kUnitBytes));
            }
          }
        }
      }
    }

   private:
    static constexpr int kLines = G::kRows / kSharing;
    static constexpr int kPasses = (kLines + G::kLoaderThreads - 1) / G::kLoaderThreads;
    static int line(int pass) { return pass * G::kLoaderThreads + loader_thread<G>(); }

    int64_t offset(int item) const {
      const Matrix& matrix = params_.weights[0].matrix;
      if (G::kSparse || kUnitBytes == 16) return item;
      if (kItemBytes == 4) return item * matrix.scale_column_stride;
      if (matrix.scale_layout == ScaleLayout::kLinear) return item;
      return (item >> 2) * (matrix.scale_layout == ScaleLayout::k128x4 ? 512 : 32) + (item & 3);
    }

    const GemmParams& params_;
    const char* starts_[kPasses];
  };

  class Reader {
   public:
    Reader(const GemmParams& params, const Work& work) : params_(params) {
      const Thread thread;
      const uint32_t row = G::first_row(thread, thread.lane / 4);
      line_ = row / kSharing;
      if constexpr (kInTiles || (kPresent && !kAligned)) {
#pragma unroll
        for (int i = 0; i < 2 * G::kSlabs; ++i) {
          const int tile_row = row + G::row_step(i / 2, i % 2);
          starts_[i] = kInTiles ? Tiles::offset_of(params, work, tile_row)
                                : low_bits(row_start(params, work, tile_row));
        }
      }
    }

    // Where the item of a column, counted from the stage's first, is.
    uint32_t address(const Stage<G>& stage, int first_chunk, int slab, int half, int column) const {
      const int skipped = surplus(starts_[2 * slab + half], first_item(params_, first_chunk));
      if constexpr (kInTiles) {
        const int item = column / kItemColumns;
        return stage.side() + starts_[2 * slab + half] + item / 4 * kScaleTileBytes + item % 4 +
               skipped;
      }
      return stage.side() + (line_ + G::row_step(slab, half) / kSharing) * kUnits * kUnitBytes +
             column / kItemColumns * kItemBytes + skipped;
    }

   private:
    const GemmParams& params_;
    int line_;
    uint32_t starts_[2 * G::kSlabs] = {};
  };
};

}  // namespace narrowmm
