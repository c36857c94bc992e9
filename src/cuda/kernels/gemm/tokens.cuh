// Gathers a tile's tokens, and their group scales, into stages.
#pragma once

#include "cuda/kernels/gemm/mainloop/rescaling.cuh"
#include "cuda/kernels/gemm/ring.cuh"
#include "cuda/kernels/gemm/schedule/schedule.cuh"
#include "cuda/kernels/ptx/memory.cuh"

namespace narrowmm {

// The row of tokens behind an output row. A caller's route may lead anywhere.
inline uint32_t source_row(const GemmParams& params, int output_row) {
  return params.route == nullptr ? output_row : __ldcg(params.route + output_row);
}

// Eight threads copy one token's chunk. Tokens past the tile's last are left as they are: an MMA
// keeps each token's sums apart, and theirs are not stored.
template <class G>
class TokenLoader {
 public:
  TokenLoader(const GemmParams& params, const Work& work, int first_chunk) : params_(params) {
    const TokenOperand& tokens = params.tokens;
    const int line = loader_thread<G>() / 8;
    const int piece = loader_thread<G>() % 8;
    lines_left_ = work.tokens - line;
    to_ = line * kChunkBytes + (piece ^ line % 8) * 16;
    byte_ = first_chunk * kChunkBytes + piece * 16 - params.leading_columns * kElementBytes;
    from_ = static_cast<const char*>(tokens.data) + work.batch * tokens.batch_stride_bytes + byte_;
#pragma unroll
    for (int pass = 0; pass < kPasses; ++pass)
      rows_[pass] = safe_row(work, pass * kTokensPerPass + line);
    if constexpr (G::kKind.token_group_scales) {
      const int token = ScaleLines<G>::token_at(loader_thread<G>());
      scales_left_ = work.tokens - token;
#pragma unroll
      for (int pass = 0; pass < kScalePasses; ++pass) {
        const uint32_t row = safe_row(work, pass * G::kLoaderThreads + token);
        scales_[pass] =
            tokens.scales + work.batch * tokens.scale_batch_stride + row * tokens.scale_row_stride;
        ptx::keep(scales_[pass]);
      }
      if constexpr (kWritesRatios) fetch_scales(first_chunk);
    }
  }

  // Loads the next stage, which starts at `first_chunk`.
  void load(const Stage<G>& stage, int first_chunk) {
    if constexpr (kWritesRatios) write_ratios(stage, first_chunk);
    const uint32_t row_bytes = params_.columns * kElementBytes;
    const uint32_t to = stage.tokens() + to_;
    const auto stride = static_cast<uint32_t>(params_.tokens.row_stride_bytes);
#pragma unroll
    for (int i = 0; i < kPasses * G::kChunks; ++i) {
      const int first = i / G::kChunks * kTokensPerPass;
      const int chunk = i % G::kChunks;
      const uint32_t byte = byte_ + chunk * kChunkBytes;  // wraps round in the leading columns
      const uint32_t at = (to ^ first % 8 * 16) + (chunk * G::kTokens + first) * kChunkBytes;
      if constexpr (kShortOfRegisters) ptx::keep(rows_[i / G::kChunks]);
      const char* from = from_ + uint64_t{rows_[i / G::kChunks]} * stride + chunk * kChunkBytes;
      // A wide tile is rarely half empty, and there are few predicates: its last token is repeated.
      const bool wanted = i / G::kChunks + 5 < kPasses || first < lines_left_;
      if constexpr (G::kKind.vector_loads) {
        ptx::copy_async_if<16>(at, from, wanted, byte < row_bytes);
      } else if (wanted) {
        ptx::copy_async<16>(at, from, byte < row_bytes ? min(row_bytes - byte, 16U) : 0);
      }
    }
    if constexpr (kWritesRatios) {
      ptx::barrier_arrive(stage.full_barrier());
    } else if constexpr (G::kKind.token_group_scales) {
      load_scales(stage, first_chunk);
    }
    ptx::barrier_arrive_after_copies(stage.full_barrier());
    byte_ += G::kChunks * kChunkBytes;
    from_ += G::kChunks * kChunkBytes;
  }

 private:
  static constexpr int kElementBytes = kChunkBytes / G::kGeometry.chunk_columns;
  static constexpr int kTokensPerPass = G::kLoaderThreads / 8;
  static constexpr int kPasses = (G::kTokens + kTokensPerPass - 1) / kTokensPerPass;
  static constexpr int kScalePasses = (G::kTokens + G::kLoaderThreads - 1) / G::kLoaderThreads;
  static constexpr bool kWritesRatios = G::kLoadersWriteRatios;
  // Then a row is kept as its number, and not as its offset in 64 bits.
  static constexpr bool kShortOfRegisters = kWritesRatios || G::kGeometry.promotes_in_halves;

  // The epilogue zeroes the sums of a row that this had to move.
  uint32_t safe_row(const Work& work, int token) const {
    const uint32_t row = source_row(params_, work.first_token + min(token, work.tokens - 1));
    return G::kKind.token_vector && row >= params_.token_rows ? 0 : row;
  }

  void load_scales(const Stage<G>& stage, uint32_t first_chunk) const {
    const uint32_t to = stage.token_scales() + loader_thread<G>() * 4;
#pragma unroll
    for (int chunk = 0; chunk < G::kChunks; ++chunk) {
      const int64_t offset = (first_chunk + chunk) / (128 / G::kGeometry.chunk_columns) *
                             params_.tokens.scale_column_stride;
#pragma unroll
      for (int pass = 0; pass < kScalePasses; ++pass) {
        const int first = pass * G::kLoaderThreads;
        ptx::copy_async_if<4>(to + (chunk * G::kTokens + first) * 4, scales_[pass] + offset,
                              first < scales_left_, first_chunk + chunk < params_.chunks);
      }
    }
  }

  // A stage ahead, so that the loader does not wait for them. A row's last scale is repeated.
  void fetch_scales(uint32_t first_chunk) {
#pragma unroll
    for (int pass = 0; pass < kScalePasses; ++pass) {
      if (pass * G::kLoaderThreads >= scales_left_) break;
#pragma unroll
      for (int chunk = 0; chunk < G::kChunks; ++chunk) {
        const uint32_t column = min(first_chunk + chunk, params_.chunks - 1U);
        fetched_scales_[pass][chunk] =
            __ldca(scales_[pass] + column * params_.tokens.scale_column_stride);
      }
    }
  }

  // In place of scales, each chunk's line has ratios, and one more has the units after the last.
  void write_ratios(const Stage<G>& stage, int first_chunk) {
#pragma unroll
    for (int pass = 0; pass < kScalePasses; ++pass) {
      const int first = pass * G::kLoaderThreads;
      if (first >= scales_left_) break;
      const uint32_t place = (first + loader_thread<G>()) * 4;
#pragma unroll
      for (int chunk = 0; chunk < G::kChunks; ++chunk) {
        ptx::store_shared(ScaleLines<G>::address(stage, chunk) + place,
                          units_[pass].move_to(fetched_scales_[pass][chunk]));
      }
      ptx::store_shared(ScaleLines<G>::address(stage, G::kChunks) + place, units_[pass].value());
    }
    fetch_scales(first_chunk + G::kChunks);
  }

  const GemmParams& params_;
  int lines_left_;
  int scales_left_;
  uint32_t to_;
  int byte_;
  const char* from_;
  uint32_t rows_[kPasses];
  const float* scales_[kScalePasses];
  float fetched_scales_[kScalePasses][G::kChunks] = {};
  SumUnit units_[kScalePasses];
};

}  // namespace narrowmm
