// Weights read in place: row-major or block-major, dense or 2:4 sparse, in any row order.
//
// A stage holds boxes of [tile rows, box_bytes], swizzled as the copy engine does it. Since weights
// reach the tensor cores through registers, a shuffled or interleaved order only changes addresses.
#pragma once

#include "cuda/kernels/gemm/weights/side.cuh"
#include "cuda/kernels/ptx/mma.cuh"
#include "numerics/pairs.h"

namespace narrowmm {

template <class G>
struct StridedWeights {
  using F = typename G::Weights;
  using Decoder = formats::UnpackedDecoder<F, G::kElement>;
  using Side = SideData<G>;
  static constexpr int kBoxBytes = G::kGeometry.box_bytes;
  static constexpr int kRowChunkBytes = G::kGeometry.row_chunk_bytes;
  static constexpr int kChunkColumns = G::kGeometry.chunk_columns;
  static constexpr int kBoxes = G::kChunks * kRowChunkBytes / kBoxBytes;
  static constexpr bool kRegroups = G::kKind.regroups_rows;
  static constexpr int kHalfRows = G::kRows / 2;
  // L2 usually fetches 256 bytes of a row at once. What a stage leaves of them must stay for the
  // next.
  static constexpr bool kWholeFetches = G::kChunks * kRowChunkBytes >= 256;
  // The codes are the MMA's own type, and need no decoding.
  static constexpr bool kNative = F::kBits * kChunkColumns == 8 * kChunkBytes;
  static constexpr bool kInWords = G::kGeometry.in_words;
  static constexpr bool kRowScales = F::kHasScales && G::kKind.group_size == formats::kWholeRow;

  static uint32_t load_row_scale(const GemmParams& /*params*/, const Matrix& matrix, int batch,
                                 int row) {
    if constexpr (!kRowScales) return 0;
    const int64_t stored = formats::stored_row(matrix.row_map, row);
    return formats::load_code<typename F::Scale>(matrix.scales,
                                                 formats::scale_offset(matrix, batch, stored, 0));
  }
  static float row_scale(uint32_t stored) {
    return kRowScales ? F::Scale::decode(stored) : Decoder::kRowFactor;
  }

  static void prefetch_descriptors(const GemmParams& params) {
#if NARROWMM_HOPPER
    if (loader_thread<G>() < 2) ptx::prefetch_tensor_map(params.tensor_maps[loader_thread<G>()]);
    if (Side::kInBoxes && loader_thread<G>() < 2)
      ptx::prefetch_tensor_map(params.side_maps[loader_thread<G>()]);
#endif
  }

  // The first byte of a row of a box, after the swizzle. XOR it with a byte's index in the row.
  static uint32_t swizzled(int stored_row) {
    const uint32_t offset = stored_row * kBoxBytes;
    return offset ^ (offset >> 3 & (kBoxBytes - 16));
  }

  class Loader {
   public:
    Loader(const GemmParams& params, const Work& work)
        : params_(params), work_(work), side_(params, work), warp_(loader_warp<G>()) {}

    void load(const Stage<G>& stage, int first_chunk) const {
#if NARROWMM_HOPPER
      if (ptx::elected()) {
        const uint64_t policy =
            ptx::cache_policy(work_.reads_weights_once && (kWholeFetches || params_.fetches_lines));
        constexpr int kSideBytes = Side::kInBoxes ? G::kGeometry.side_stage_bytes : 0;
        const typename Side::Tiles tiles(params_, work_, first_chunk);
        if (warp_ == 0) {
          ptx::barrier_arrive_expecting(
              stage.full_barrier(),
              G::kGeometry.weight_stage_bytes + (Side::kInTiles ? tiles.bytes() : kSideBytes));
        }
        if (Side::kInTiles && warp_ == G::kLoaderWarps - 1) tiles.load(stage);
        if (Side::kInBoxes && warp_ == G::kLoaderWarps - 1) {
#pragma unroll
          for (int half = 0; half < 2; ++half) {
            const int3 at{Side::first_box_byte(params_, first_chunk), first_stored_row(half),
                          params_.weights[0].matrix.batches == 1 ? 0 : work_.batch};
            ptx::copy_box(stage.side() + half * kSideBytes / 2, params_.side_maps[half], at,
                          stage.full_barrier(), ptx::cache_policy(false));
          }
        }
#pragma unroll
        for (int first = 0; first < 2 * kBoxes; first += G::kLoaderWarps) {
          const uint32_t i = first + warp_;
          if (i >= 2 * kBoxes) break;
          const uint32_t to = stage.weights() + i * kHalfRows * kBoxBytes;
          const void* map = params_.tensor_maps[i % 2];
          const int3 at = corner(first_chunk, i / 2, i % 2);
          if (!G::kPaired || !work_.shares_weights) {
            ptx::copy_box<kRegroups>(to, map, at, stage.full_barrier(), policy);
          } else if (i % 2 == blockIdx.x % 2) {
            ptx::copy_box_to_pair(to, map, at, stage.full_barrier(), policy);
          }
        }
      }
#else
#pragma unroll 2
      for (int i = 0; i < 2 * kBoxes; ++i) {
        copy_box(stage.weights() + i * kHalfRows * kBoxBytes, first_chunk, i / 2, i % 2);
      }
#endif
      side_.load(stage, first_chunk);
    }

    void prefetch(int first_chunk) const {
      if (warp_ != 0 || !ptx::elected()) return;
#pragma unroll
      for (int i = 0; i < 2 * kBoxes; ++i) {
        ptx::prefetch_box<kRegroups>(params_.tensor_maps[i % 2], corner(first_chunk, i / 2, i % 2));
      }
    }

   private:
    int first_byte(int first_chunk, int box) const {
      return first_chunk * kRowChunkBytes + box * kBoxBytes -
             params_.leading_columns * F::kBits / 8;
    }
    int first_stored_row(int half) const {
      return (params_.one_matrix ? 2 * work_.channel_tile + half : work_.channel_tile) * kHalfRows;
    }

    int3 corner(int first_chunk, int box, int half) const {
      const int byte = first_byte(first_chunk, box);
      const int batch = work_.batch * params_.boxes_per_batch;
      if (params_.weights[0].matrix.layout == Layout::kBlockMajor) {
        return {byte & 127, first_stored_row(half), batch + (byte >> 7)};
      }
      return {byte, first_stored_row(half), batch};
    }

    // What the copy engine does, for cards without one.
    void copy_box(uint32_t to, int first_chunk, int box, int half) const {
      constexpr int kPieces = kBoxBytes / 16;
      constexpr int kRowsPerPass = G::kLoaderThreads / kPieces;
      const Matrix& matrix = params_.weights[G::kGated ? half : 0].matrix;
      const bool blocks = matrix.layout == Layout::kBlockMajor;
      const int piece = loader_thread<G>() % kPieces * 16;
      const int byte = first_byte(first_chunk, box) + piece;
      const int valid = byte < 0 ? 0 : min(max(params_.columns * F::kBits / 8 - byte, 0), 16);
      const int64_t column = blocks ? (byte >> 7) * matrix.row_stride_bytes + (byte & 127) : byte;
      const char* from =
          static_cast<const char*>(matrix.data) + work_.batch * matrix.batch_stride_bytes + column;
      const uint32_t stride = blocks ? 128 : matrix.row_stride_bytes;
      const int line = loader_thread<G>() / kPieces;
      const int rows_left = formats::stored_rows(matrix) - first_stored_row(half) - line;
      from += uint64_t{stride} * (first_stored_row(half) + line);
#pragma unroll
      for (int first = 0; first < kHalfRows; first += kRowsPerPass) {
        const uint32_t at = to + (swizzled(line) ^ piece) + first * kBoxBytes;
        const bool wanted = kHalfRows % kRowsPerPass == 0 || first + line < kHalfRows;
        if constexpr (G::kKind.vector_loads && kNative) {
          ptx::copy_async_if<16>(at, from, wanted, valid != 0 && first < rows_left);
        } else if (wanted) {
          ptx::copy_async<16>(at, from, first < rows_left ? valid : 0);
        }
        ptx::keep(from += uint64_t{stride} * kRowsPerPass);
      }
    }

    const GemmParams& params_;
    Work work_;
    typename Side::Loader side_;
    int warp_;
  };

  class Reader {
   public:
    Reader(const GemmParams& params, const Work& work, const Stage<G>& /*first_stage*/)
        : side_(params, work) {
      const Thread thread;
#pragma unroll
      for (int slab = 0; slab < G::kSlabs; ++slab) {
        if constexpr (kNative || kInWords) {  // each lane gives ldmatrix one row of one matrix
          const int row =
              G::first_row(thread, thread.lane % 8) + G::row_step(slab, thread.lane / 8 % 2);
          rows_[slab][0] = row_offset(params, row) ^ thread.lane / 16 * 16;
        } else {
#pragma unroll
          for (int half = 0; half < 2; ++half) {
            const int row = G::first_row(thread, thread.lane / 4) + G::row_step(slab, half);
            rows_[slab][half] = row_offset(params, row) + thread.lane % 4 * kPairBytes;
          }
        }
      }
    }

    // There are no registers to hold a slab's codes early, so fetching only notes where they are.
    struct Codes {
      Stage<G> stage;
      int first_chunk;
      int chunk;
    };

    Codes fetch(const Stage<G>& stage, int first_chunk, int chunk, int /*slab*/) const {
      return {stage, first_chunk, chunk};
    }

    void decode(Fragments& fragments, const Codes& codes, int slab) const {
      const auto& [stage, first_chunk, chunk] = codes;
      if constexpr (kNative) {
#pragma unroll
        for (int j = 0; j < kRowChunkBytes / 32; ++j) {
          ptx::load_matrices(fragments.a[j],
                             address(stage, rows_[slab][0], chunk * kRowChunkBytes + j * 32));
        }
        if constexpr (G::kSparse) read_metadata(fragments, stage, first_chunk, chunk, slab);
      } else {
        uint32_t words[4];
        if constexpr (kInWords)
          ptx::load_matrices(words, address(stage, rows_[slab][0], chunk * kRowChunkBytes));
#pragma unroll
        for (int half = 0; half < 2; ++half)
          widen_row(fragments, stage, first_chunk, chunk, slab, half, words);
        fragments.pin();
      }
    }

    // A block scale that is applied to sums, for a column counted from the stage's first.
    float scale(const Stage<G>& stage, int first_chunk, int slab, int half, int column) const {
      return F::Scale::decode(ptx::load_shared<Side::kItemBytes>(
          side_.address(stage, first_chunk, slab, half, column)));
    }

   private:
    static constexpr int kPairBytes = F::kBits / 4;

    static uint32_t row_offset(const GemmParams& params, int tile_row) {
      const int projection = G::projection_of(tile_row);
      const RowMap& map = params.weights[projection].matrix.row_map;
      uint32_t row = formats::stored_row(map, tile_row % G::kChannels);
      if constexpr (kRegroups) row = regrouped_row(row, map.step == 1 ? row_runs(1) : row_runs(2));
      return swizzled(row + (params.one_matrix ? 0 : projection * kHalfRows));
    }

    static uint32_t address(const Stage<G>& stage, uint32_t row, int byte) {
      const int within = byte % kBoxBytes;
      return ((stage.weights() + row) ^ (within & ~15)) + within % 16 +
             byte / kBoxBytes * G::kRows * kBoxBytes;
    }

    uint32_t two_scales(const Stage<G>& stage, int first_chunk, int slab, int half,
                        int column) const {
      const uint32_t at = side_.address(stage, first_chunk, slab, half, column);
      constexpr int kBytes = Side::kItemBytes;
      if constexpr (Side::kAligned) return ptx::load_shared<2 * kBytes>(at);
      return ptx::load_shared<kBytes>(at) | ptx::load_shared<kBytes>(at + kBytes) << 8 * kBytes;
    }

    void widen_row(Fragments& fragments, const Stage<G>& stage, int first_chunk, int chunk,
                   int slab, int half, const uint32_t* words) const {
      constexpr bool kScaled = Side::kPresent && !G::kGeometry.scales_after_mma;
      uint32_t scales = 0;
#pragma unroll
      for (int i = 0; i < 8; ++i) {
        const int column = chunk * kChunkColumns + i * 8;
        uint32_t pair;
        if constexpr (kInWords) {
          pair = Decoder::codes(formats::CodeWord{words[i / 4 * 2 + half], i % 4});
        } else {
          pair = Decoder::codes(ptx::load_shared<kPairBytes>(
              address(stage, rows_[slab][half], column * F::kBits / 8)));
        }
        if constexpr (kScaled) {
          if (i * 8 % (2 * Side::kItemColumns) == 0) {
            scales = Decoder::scales(two_scales(stage, first_chunk, slab, half, column));
            if (kInWords && Side::kItemColumns == 16)
              scales = formats::pick_bytes(scales, 0, lane() % 4 < 2 ? 0x1010 : 0x3232);
          }
          pair = formats::Pair<G::kElement>::multiply(
              pair, formats::both_halves(scales, i * 8 / Side::kItemColumns % 2));
        }
        fragments.at(half, i) = pair;
      }
    }

    // With 16-bit values a lane gives 16 columns of both its rows, and the MMA picks two lanes of
    // the four. With FP8 it gives 32 columns of one row, for each MMA.
    void read_metadata(Fragments& fragments, const Stage<G>& stage, int first_chunk, int chunk,
                       int slab) const {
      const int column = chunk * kChunkColumns;
      if constexpr (G::kElement == formats::kE4m3Element) {
        const uint32_t at =
            side_.address(stage, first_chunk, slab, lane() % 2, column) + lane() / 2 % 2 * 4;
        fragments.metadata[0] = ptx::load_shared<4>(at);
        fragments.metadata[1] = ptx::load_shared<4>(at + 8);
      } else {
        const uint32_t top = side_.address(stage, first_chunk, slab, 0, column) + lane() % 4 * 2;
        const uint32_t bottom = side_.address(stage, first_chunk, slab, 1, column) + lane() % 4 * 2;
        fragments.metadata[0] = ptx::load_shared<2>(top) | ptx::load_shared<2>(bottom) << 16;
        fragments.metadata[1] = fragments.metadata[0];
      }
    }

    typename Side::Reader side_;
    uint32_t rows_[G::kSlabs][2];
  };
};

}  // namespace narrowmm
