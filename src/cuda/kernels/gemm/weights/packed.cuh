// Packed 4-bit weights: into a stage by one bulk copy per panel, then decoded in registers.
//
// A source of weights has a Loader, for the loading warps, and a Reader, for the math warps. Both
// live for one tile.
#pragma once

#include "cuda/kernels/gemm/ring.cuh"
#include "cuda/kernels/gemm/schedule/schedule.cuh"
#include "cuda/kernels/gemm/weights/chunk_scales.cuh"
#include "cuda/kernels/gemm/weights/row_bytes.cuh"
#include "cuda/kernels/ptx/mma.cuh"
#include "numerics/addressing.h"

namespace narrowmm {

template <class G>
struct PackedWeights {
  using F = typename G::Weights;
  static constexpr bool kLong = G::kKind.long_blocks;
  // These are the layout's chunks, of which one in FP8 takes two.
  static constexpr int kPieces = G::kGeometry.chunk_columns / packed::kChunkColumns;
  static constexpr int kStagePieces = G::kChunks * kPieces;
  static constexpr bool kBareCodes = G::kGeometry.scales_after_mma;
  static constexpr int kPanels = G::kRows / packed::kPanelRows;

  static constexpr packed::Blocks blocks() { return formats::packed_blocks<F>(kLong); }
  static constexpr int kPanelBytes = formats::packed_blocks<F>(kLong).chunk_offset(kStagePieces);

  static int row_pieces(const GemmParams& params) {
    return (params.columns + params.leading_columns + packed::kChunkColumns - 1) /
           packed::kChunkColumns;
  }

  // A stage with only the second half of a long block starts at that block's scales.
  static bool starts_at_side(int first_chunk) {
    return kLong && kStagePieces == 1 && (first_chunk & 1) != 0;
  }
  static uint32_t stage_offset(uint32_t first_chunk) {
    if constexpr (kLong && kStagePieces == 1) {
      return first_chunk / 2 * blocks().chunk_offset(2) + first_chunk % 2 * packed::kChunkCodeBytes;
    } else {
      return first_chunk / G::kChunks * kPanelBytes;
    }
  }

  // What the epilogue multiplies a row by, as it is stored and as a number.
  static uint32_t load_row_scale(const GemmParams& params, const Matrix& matrix, int batch,
                                 int row) {
    return RowBytes<G>::stored_exponents(params, matrix, batch)[row];
  }
  static float row_scale(uint32_t stored) {
    if constexpr (kBareCodes) {
      return F::template kBareFactor<G::kElement>;
    } else {
      return F::template row_factor<G::kElement>(stored);
    }
  }

  static void prefetch_descriptors(const GemmParams& /*params*/) {}

  class Loader {
   public:
    Loader(const GemmParams& params, const Work& work)
        : first_panel_(NARROWMM_HOPPER ? loader_warp<G>() : 0),
          row_bytes_(blocks().chunk_offset(row_pieces(params))),
          policy_(ptx::cache_policy(work.reads_weights_once)) {
#pragma unroll
      for (int turn = 0; turn < kTurns; ++turn) {
        const int tile_row = min(panel(turn), kPanels - 1) * packed::kPanelRows;
        const Matrix& matrix = params.weights[G::projection_of(tile_row)].matrix;
        const uint32_t index = weight_row<G>(params, work, tile_row);
        from_[turn] = static_cast<const char*>(matrix.data) +
                      work.batch * matrix.batch_stride_bytes +
                      uint64_t{index / packed::kPanelRows} * row_bytes_;
      }
    }

    void load(const Stage<G>& stage, int first_chunk) const {
      const uint32_t offset = stage_offset(first_chunk);
      const int bytes = min(kPanelBytes, row_bytes_ - offset);
#if NARROWMM_HOPPER
      if (!ptx::elected()) return;
      if (first_panel_ == 0) ptx::barrier_arrive_expecting(stage.full_barrier(), kPanels * bytes);
#endif
#pragma unroll
      for (int turn = 0; turn < kTurns; ++turn) {
        const uint32_t to = stage.weights() + panel(turn) * kPanelBytes;
#if NARROWMM_HOPPER
        if (kPanels % kTakers == 0 || panel(turn) < kPanels) {
          ptx::copy_bulk(to, from_[turn] + offset, bytes, stage.full_barrier(), policy_);
        }
#else
#pragma unroll
        for (int first = 0; first < kPanelBytes; first += G::kLoaderThreads * 16) {
          const int at = first + loader_thread<G>() * 16;
          ptx::copy_async_if<16>(to + at, from_[turn] + offset + at, at < bytes, true);
        }
#endif
      }
    }

    void prefetch(int first_chunk) const {
      const uint32_t offset = stage_offset(first_chunk);
      if (!ptx::elected()) return;
#pragma unroll
      for (int turn = 0; turn < kTurns; ++turn) {
        if (panel(turn) >= kPanels) break;
        ptx::prefetch_bulk(from_[turn] + offset, min(kPanelBytes, row_bytes_ - offset));
      }
    }

   private:
    static constexpr int kTakers = NARROWMM_HOPPER ? G::kLoaderWarps : 1;
    static constexpr int kTurns = (kPanels + kTakers - 1) / kTakers;
    int panel(int turn) const { return first_panel_ + turn * kTakers; }

    int first_panel_;
    uint32_t row_bytes_;  // of a whole panel
    uint64_t policy_;
    const char* from_[kTurns];
  };

  class Reader {
   public:
    Reader(const GemmParams& params, const Work& /*work*/, const Stage<G>& first_stage)
        : row_pieces_(row_pieces(params)) {
      const Thread thread;
      const int row = G::first_row(thread, thread.lane / 4);
      const int line = row % packed::kPanelRows;
      const int panel = row / packed::kPanelRows * kPanelBytes;
      codes_ = panel + packed::word_offset(line, thread.lane % 4, 0);
      scales_ = panel + blocks().scales_offset(line);
      zero_points_ = panel + blocks().zero_points_offset(line);
      if constexpr (kBareCodes && G::kGeometry.rescales) {
        scales_ += scales_step(G::row_step(thread.lane / 2 % G::kSlabs, thread.lane % 2));
      }
      ptx::keep(codes_);
      ptx::keep(scales_);
      if constexpr (F::kHasZeroPoints) ptx::keep(zero_points_);
      if constexpr (kReadsExponents) {
#pragma unroll
        for (int i = 0; i < 2 * G::kSlabs; ++i) {
          const int tile_row = row + G::row_step(i / 2, i % 2);
          exponents_[i] = ptx::load_shared<1>(RowBytes<G>::exponents(first_stage) + tile_row);
        }
      }
    }

    struct Codes {
      uint2 words[2][kPieces];
      formats::ChunkScales scales[2][kPieces];
    };

    // `chunk` counts from the stage's first, which is the row's `first_chunk`.
    Codes fetch(const Stage<G>& stage, int first_chunk, int chunk, int slab) const {
      Codes codes;
#pragma unroll
      for (int i = 0; i < 2 * kPieces; ++i) {
        const uint32_t step = G::row_step(slab, i % 2);
        const uint32_t line = step % packed::kPanelRows;
        const uint32_t panel = stage.weights() + step / packed::kPanelRows * kPanelBytes;
        const bool stale = is_stale(first_chunk + chunk, i / 2);  // then the first is read again
        const int piece = chunk * kPieces + (stale ? 0 : i / 2);
        codes.words[i % 2][i / 2] = ptx::load_shared8(
            panel + codes_ + codes_offset(first_chunk, piece) + line * packed::kRowCodeBytes);
        if constexpr (!kBareCodes || F::kHasZeroPoints) {
          const uint32_t side = panel + side_offset(first_chunk, piece);
          codes.scales[i % 2][i / 2] = load_chunk_scales<F, blocks().scale_bytes>(
              side + scales_ + blocks().scales_offset(line), side + zero_points_ + line);
        }
      }
      return codes;
    }

    void decode(Fragments& fragments, const Codes& codes, int slab) const {
      if constexpr (kOneScaleInChunk && kPieces == 1 && !kReadsExponents) {
        decode_across_rows(fragments, codes);
      } else {
        decode_along_rows(fragments, codes, slab);
      }
      fragments.pin();
    }

    // Replaces what decode() made of `codes` by what its rounding left out.
    void keep_rests(Fragments& fragments, const Codes& codes, int slab) const {
#pragma unroll
      for (int i = 0; i < 16; ++i) {
        const formats::ChunkScales scales = codes.scales[i / 8][0];
        uint32_t& pair = fragments.at(i / 8, i % 8);
        pair = F::rest_of(pair, codes.words[i / 8][0], kLong ? F::paired(scales, scales) : scales,
                          exponents_[2 * slab + i / 8], i % 8);
      }
    }

    // A block scale that is applied to sums, for a column counted from the stage's first.
    float scale(const Stage<G>& stage, int first_chunk, int slab, int half, int column) const {
      constexpr int kBytes = F::Scale::kBits / 8;
      const int piece = column / packed::kChunkColumns;
      if (is_stale(first_chunk, piece)) return 0;
      const int at = scales_step(G::row_step(slab, half)) + side_offset(first_chunk, piece) +
                     column % packed::kChunkColumns / F::kGroupSize * kBytes;
      return F::Scale::decode(ptx::load_shared<kBytes>(stage.weights() + scales_ + at));
    }

    // Where sums are rescaled, lane l has in its stead the scale of slab l / 2 and half l % 2.
    float lane_scale(const Stage<G>& stage, int first_chunk, int chunk) const {
      return scale(stage, first_chunk, 0, 0, chunk * G::kGeometry.chunk_columns);
    }

   private:
    static constexpr bool kOneScaleInChunk = G::kKind.group_size == packed::kChunkColumns;
    static constexpr bool kReadsExponents =
        F::template kDecodeReadsExponent<G::kElement> && !kBareCodes;
    static_assert(!kReadsExponents || G::kGeometry.rounds);

    // Within a stage's panel.
    static int codes_offset(int first_chunk, int piece) {
      return starts_at_side(first_chunk) ? blocks().side_bytes() : blocks().chunk_offset(piece);
    }
    static int side_offset(int first_chunk, int piece) {
      return starts_at_side(first_chunk) ? 0 : blocks().side_offset(piece);
    }
    static uint32_t scales_step(uint32_t rows) {
      return rows / packed::kPanelRows * kPanelBytes +
             blocks().scales_offset(rows % packed::kPanelRows);
    }

    static void decode_chunk(uint2 words, formats::ChunkScales scales, uint32_t exponent,
                             uint32_t* out) {
      if constexpr (kBareCodes) {
        F::template decode_bare<G::kElement>(words, scales, out);
      } else {
        F::template decode_chunk<G::kElement>(words, scales, exponent, out);
      }
    }

    void decode_along_rows(Fragments& fragments, const Codes& codes, int slab) const {
      constexpr int kRegisters = 8 / kPieces;
#pragma unroll
      for (int i = 0; i < 2 * kPieces; ++i) {
        formats::ChunkScales scales = codes.scales[i % 2][i / 2];
        if constexpr (kLong) scales = F::paired(scales, scales);
        uint32_t decoded[kRegisters];
        decode_chunk(codes.words[i % 2][i / 2], scales, exponents_[2 * slab + i % 2], decoded);
#pragma unroll
        for (int j = 0; j < kRegisters; ++j)
          fragments.at(i % 2, i / 2 * kRegisters + j) = decoded[j];
      }
    }

    // A thread's two rows take the place of a chunk's two groups.
    static void decode_across_rows(Fragments& fragments, const Codes& codes) {
      const formats::ChunkScales scales = F::paired(codes.scales[0][0], codes.scales[1][0]);
      const uint2 top = codes.words[0][0];
      const uint2 bottom = codes.words[1][0];
#pragma unroll
      for (int run = 0; run < 2; ++run) {
        uint32_t decoded[8];
        decode_chunk(run == 0 ? uint2{top.x, bottom.x} : uint2{top.y, bottom.y}, scales, 0,
                     decoded);
#pragma unroll
        for (int j = 0; j < 8; ++j) fragments.at(j / 4, 4 * run + j % 4) = decoded[j];
      }
    }

    // A row may end halfway through an FP8 chunk. The tokens are zero there, but stale scales could
    // be NaN, unless the block is long. `piece` counts from the first of `chunk`.
    bool is_stale(int chunk, int piece) const {
      return !kLong && piece % kPieces == 1 && chunk * 2 + piece >= row_pieces_;
    }

    int row_pieces_;
    uint32_t codes_;
    uint32_t scales_;
    uint32_t zero_points_;
    uint32_t exponents_[2 * G::kSlabs] = {};
  };
};

}  // namespace narrowmm
