// Gathers a tile's tokens, and their group scales, into stages.
#pragma once

#include "cuda/kernels/gemm_ring.cuh"
#include "cuda/kernels/gemm_schedule.cuh"
#include "cuda/kernels/ptx_memory.cuh"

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
  TokenLoader(const GemmParams& params, const Work& work)
      : params_(params), batch_(work.batch), tokens_(work.tokens) {
#pragma unroll
    for (int pass = 0; pass < kPasses; ++pass) {
      const int token = min(pass * kTokensPerPass + thread() / 8, tokens_ - 1);
      rows_[pass] = safe_row(work.first_token + token);
    }
    if constexpr (G::kKind.token_group_scales) {
#pragma unroll
      for (int pass = 0; pass < kScalePasses; ++pass) {
        const int token = min(pass * G::kLoaderThreads + thread(), tokens_ - 1);
        scale_rows_[pass] = safe_row(work.first_token + token);
      }
    }
  }

  void load(const Stage<G>& stage, int first_chunk) const {
    const int line = thread() / 8;
    const uint32_t to = stage.tokens() + line * kChunkBytes + ((thread() ^ line) & 7) * 16;
    const auto stride = static_cast<uint32_t>(params_.tokens.row_stride_bytes);
#pragma unroll
    for (int chunk = 0; chunk < G::kChunks; ++chunk) {
      const int byte = (first_chunk + chunk) * kChunkBytes + thread() % 8 * 16 -
                       params_.leading_columns * kElementBytes;
      const int valid = byte < 0 ? 0 : min(max(params_.columns * kElementBytes - byte, 0), 16);
      const char* from = static_cast<const char*>(params_.tokens.data) +
                         batch_ * params_.tokens.batch_stride_bytes + (valid == 0 ? 0 : byte);
#pragma unroll
      for (int pass = 0; pass < kPasses; ++pass) {
        const int first = pass * kTokensPerPass;
        if (first + line >= tokens_) continue;
        const uint32_t at = (to ^ first % 8 * 16) + (chunk * G::kTokens + first) * kChunkBytes;
        if constexpr (G::kKind.vector_loads) {
          ptx::gather_async(at, from, rows_[pass], stride, valid != 0);
        } else {
          ptx::copy_async<16>(at, from + uint64_t{rows_[pass]} * stride, valid);
        }
      }
    }
    if constexpr (G::kKind.token_group_scales) load_scales(stage, first_chunk);
  }

 private:
  static constexpr int kElementBytes = kChunkBytes / G::kGeometry.chunk_columns;
  static constexpr int kTokensPerPass = G::kLoaderThreads / 8;
  static constexpr int kPasses = (G::kTokens + kTokensPerPass - 1) / kTokensPerPass;
  static constexpr int kScalePasses = (G::kTokens + G::kLoaderThreads - 1) / G::kLoaderThreads;

  static int thread() { return loader_thread<G>(); }

  // The epilogue zeroes the sums of a row that this had to move.
  uint32_t safe_row(int output_row) const {
    const uint32_t row = source_row(params_, output_row);
    return G::kKind.token_vector && row >= params_.token_rows ? 0 : row;
  }

  void load_scales(const Stage<G>& stage, int first_chunk) const {
    const TokenOperand& tokens = params_.tokens;
#pragma unroll
    for (int pass = 0; pass < kScalePasses; ++pass) {
      const int token = pass * G::kLoaderThreads + thread();
      if (token >= tokens_) continue;
      const float* row = tokens.scales + batch_ * tokens.scale_batch_stride +
                         scale_rows_[pass] * tokens.scale_row_stride;
#pragma unroll
      for (int chunk = 0; chunk < G::kChunks; ++chunk) {
        const int group =
            min(first_chunk + chunk, params_.chunks - 1) * G::kGeometry.chunk_columns / 128;
        ptx::copy_async<4>(stage.token_scales() + (chunk * G::kTokens + token) * 4,
                           row + group * tokens.scale_column_stride, 4);
      }
    }
  }

  const GemmParams& params_;
  int batch_;
  int tokens_;
  uint32_t rows_[kPasses];
  uint32_t scale_rows_[kScalePasses];
};

}  // namespace narrowmm
