// Packed 4-bit weights: into a stage by one bulk copy per panel, then decoded in registers.
//
// A source of weights has a Loader, for the loading warps, and a Reader, for the math warps. Both
// live for one tile.
#pragma once

#include "cuda/kernels/gemm/ring.cuh"
#include "cuda/kernels/gemm/schedule/schedule.cuh"
#include "cuda/kernels/gemm/weights/chunk_scales.cuh"
#include "cuda/kernels/ptx/mma.cuh"
#include "numerics/addressing.h"

namespace narrowmm {

template <class G>
struct PackedWeights {
  using F = typename G::Weights;
  static constexpr int kScaleBytes = formats::PackedRow<F>::kScaleBytes;
  static constexpr int kBlockBytes = formats::PackedRow<F>::kBlockBytes;
  static constexpr int kBlocksPerChunk = G::kGeometry.chunk_columns / packed::kChunkColumns;
  static constexpr int kPanelBytes = G::kChunks * kBlocksPerChunk * kBlockBytes;  // in a stage
  static constexpr bool kBareCodes = G::kGeometry.scales_after_mma;
  static constexpr int kPanels = G::kRows / packed::kPanelRows;

  static int row_blocks(const GemmParams& params) {
    return (params.columns + params.leading_columns + packed::kChunkColumns - 1) /
           packed::kChunkColumns;
  }

  // What the epilogue multiplies a row by, as it is stored and as a number.
  static uint32_t load_row_scale(const GemmParams& params, const Matrix& matrix, int batch,
                                 int row) {
    return static_cast<const uint8_t*>(
        matrix.data)[batch * matrix.batch_stride_bytes + params.exponents_offset + row];
  }
  static float row_scale(uint32_t stored) {
    if constexpr (kBareCodes) {
      return G::kElement == formats::kE4m3Element ? F::kBareFp8Factor : 1.0F;
    } else {
      return F::template row_factor<G::kElement>(stored);
    }
  }

  static void prefetch_descriptors(const GemmParams& /*params*/) {}

  class Loader {
   public:
    Loader(const GemmParams& params, const Work& work)
        : first_panel_(NARROWMM_HOPPER ? loader_warp<G>() : 0),
          row_bytes_(row_blocks(params) * kBlockBytes),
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
      const uint32_t offset = first_chunk * kBlocksPerChunk * kBlockBytes;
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
      const uint32_t offset = first_chunk * kBlocksPerChunk * kBlockBytes;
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
    Reader(const GemmParams& params, const Work& work) : row_blocks_(row_blocks(params)) {
      const Thread thread;
      const int row = G::first_row(thread, thread.lane / 4);
      const int panel = row / packed::kPanelRows * kPanelBytes;
      codes_ = panel + packed::word_offset(row % packed::kPanelRows, thread.lane % 4, 0);
      scales_ = panel + packed::scales_offset(row % packed::kPanelRows, kScaleBytes);
      zero_points_ =
          panel + packed::zero_points_offset(row % packed::kPanelRows, F::kPackedScaleBytes);
      ptx::keep(codes_);
      ptx::keep(scales_);
      if constexpr (F::kHasZeroPoints) ptx::keep(zero_points_);
      if constexpr (F::template kDecodeReadsExponent<G::kElement> && !kBareCodes) {
#pragma unroll
        for (int i = 0; i < 2 * G::kSlabs; ++i) {
          const int tile_row = row + G::row_step(i / 2, i % 2);
          exponents_[i] = load_row_scale(params, params.weights[G::projection_of(tile_row)].matrix,
                                         work.batch, weight_row<G>(params, work, tile_row));
        }
      }
    }

    struct Codes {
      uint2 words[2][kBlocksPerChunk];
      formats::ChunkScales scales[2][kBlocksPerChunk];
    };

    // `chunk` counts from the stage's first, which is the row's `first_chunk`.
    Codes fetch(const Stage<G>& stage, int first_chunk, int chunk, int slab) const {
      Codes codes;
#pragma unroll
      for (int i = 0; i < 2 * kBlocksPerChunk; ++i) {
        const int block = i / 2;
        const int step = G::row_step(slab, i % 2);
        const int line = step % packed::kPanelRows;
        const bool stale = is_stale(first_chunk + chunk, block);  // then the first is read again
        const uint32_t at = step / packed::kPanelRows * kPanelBytes +
                            (chunk * kBlocksPerChunk + (stale ? 0 : block)) * kBlockBytes;
        codes.words[i % 2][block] =
            ptx::load_shared8(stage.weights() + codes_ + (at + line * packed::kRowCodeBytes));
        codes.scales[i % 2][block] =
            load_chunk_scales<F>(stage.weights() + scales_ + (at + line * kScaleBytes),
                                 stage.weights() + zero_points_ + (at + line));
      }
      return codes;
    }

    void decode(Fragments& fragments, const Codes& codes, int slab) const {
      constexpr int kRegisters = 8 / kBlocksPerChunk;
#pragma unroll
      for (int i = 0; i < 2 * kBlocksPerChunk; ++i) {
        uint32_t decoded[kRegisters];
        const uint2 words = codes.words[i % 2][i / 2];
        const formats::ChunkScales scales = codes.scales[i % 2][i / 2];
        if constexpr (kBareCodes) {
          F::template decode_chunk<G::kElement>(words, F::with_unit_scales(scales), F::kUnmoved,
                                                decoded);
        } else {
          F::template decode_chunk<G::kElement>(words, scales, exponents_[2 * slab + i % 2],
                                                decoded);
        }
#pragma unroll
        for (int j = 0; j < kRegisters; ++j)
          fragments.at(i % 2, i / 2 * kRegisters + j) = decoded[j];
      }
      fragments.pin();
    }

    // A block scale that is applied to sums, for a column counted from the stage's first.
    float scale(const Stage<G>& stage, int first_chunk, int slab, int half, int column) const {
      constexpr int kBytes = F::Scale::kBits / 8;
      if (is_stale(first_chunk, column / packed::kChunkColumns)) return 0;
      const int step = G::row_step(slab, half);
      const int at = step / packed::kPanelRows * kPanelBytes +
                     column / packed::kChunkColumns * kBlockBytes +
                     step % packed::kPanelRows * kScaleBytes +
                     column % packed::kChunkColumns / F::kGroupSize * kBytes;
      return F::Scale::decode(ptx::load_shared<kBytes>(stage.weights() + scales_ + at));
    }

   private:
    // A row may end halfway through an FP8 chunk. The tokens are zero there, but stale bytes could
    // decode to NaN. `block` counts from the first of `chunk`.
    bool is_stale(int chunk, int block) const {
      return block % kBlocksPerChunk == 1 && chunk * 2 + block >= row_blocks_;
    }

    int row_blocks_;
    uint32_t codes_;
    uint32_t scales_;
    uint32_t zero_points_;
    uint32_t exponents_[2 * G::kSlabs] = {};
  };
};

}  // namespace narrowmm
