// Gathers a tile's tokens, and their group scales, into stages.
#pragma once

#include "cuda/kernels/gemm_ring.cuh"
#include "cuda/kernels/gemm_schedule.cuh"
#include "cuda/kernels/ptx_memory.cuh"

namespace narrowmm {

// The row of tokens behind an output row, or -1 for a route that leads outside them.
inline int source_row(const GemmParams& params, int output_row) {
  if (params.route == nullptr) return output_row;
  const int row = __ldcg(params.route + output_row);
  return static_cast<uint32_t>(row) < static_cast<uint32_t>(params.token_rows) ? row : -1;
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
      rows_[pass] = source_row(params, work.first_token + token);
    }
    if constexpr (G::kKind.token_group_scales) {
#pragma unroll
      for (int pass = 0; pass < kScalePasses; ++pass) {
        const int token = min(pass * G::kLoaderThreads + thread(), tokens_ - 1);
        scale_rows_[pass] = source_row(params, work.first_token + token);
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
        const int row = rows_[pass];
        ptx::copy_async<16>((to ^ first % 8 * 16) + (chunk * G::kTokens + first) * kChunkBytes,
                            from + uint64_t{static_cast<uint32_t>(max(row, 0))} * stride,
                            row < 0 ? 0 : valid);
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

  void load_scales(const Stage<G>& stage, int first_chunk) const {
    const TokenOperand& tokens = params_.tokens;
#pragma unroll
    for (int pass = 0; pass < kScalePasses; ++pass) {
      const int token = pass * G::kLoaderThreads + thread();
      if (token >= tokens_) continue;
      const float* row = tokens.scales + batch_ * tokens.scale_batch_stride +
                         max(scale_rows_[pass], 0) * tokens.scale_row_stride;
#pragma unroll
      for (int chunk = 0; chunk < G::kChunks; ++chunk) {
        const int group = min(first_chunk + chunk, params_.chunks - 1) * G::kGeometry.chunk_columns / 128;
        ptx::copy_async<4>(stage.token_scales() + (chunk * G::kTokens + token) * 4,
                           row + group * tokens.scale_column_stride, scale_rows_[pass] < 0 ? 0 : 4);
      }
    }
  }

  const GemmParams& params_;
  int batch_;
  int tokens_;
  int rows_[kPasses];
  int scale_rows_[kScalePasses];
};

}  // namespace narrowmm
