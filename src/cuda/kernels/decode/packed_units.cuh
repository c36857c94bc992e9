// Units of packed 4-bit weights: a tile's 8 rows out of four neighbouring chunks of a panel.
//
//   [ 4 chunks x 256 code bytes | 4 or 2 blocks x 8 rows' scales | their zero points ]
//
// A lane reads 16 bytes at once, which are the words of two lanes of the packed layout. Lanes 0 and
// 1 of a row so cover an even chunk, and lanes 2 and 3 the next, whose bytes are XORed with 64 to
// lie in other banks.
#pragma once

#include "cuda/kernels/decode/block.cuh"
#include "cuda/kernels/decode/products.cuh"
#include "cuda/kernels/gemm/weights/chunk_scales.cuh"

namespace narrowmm::stages::decode {

template <class F, Layout kLayout, int kScaleColumns, Format kElement>
struct PackedUnits {
  // Codes that are packed for FP8 decode to that, and are then widened.
  static constexpr bool kThroughFp8 = kLayout == Layout::kPacked8;
  static constexpr Format kDecoded = kThroughFp8 ? formats::kE4m3Element : kElement;
  static constexpr bool kLong = kScaleColumns == packed::kLongBlockColumns;

  static constexpr int kChunks = 4;
  static constexpr packed::Blocks blocks() { return formats::packed_blocks<F>(kLong); }
  static constexpr int kBlockChunks = kLong ? 2 : 1;
  static constexpr int kBlocks = kChunks / kBlockChunks;
  static constexpr int kBlockBytes = formats::packed_blocks<F>(kLong).chunk_offset(kBlockChunks);
  static constexpr int kScaleBytes = formats::packed_blocks<F>(kLong).scale_bytes;
  static constexpr int kChunkBytes = kTileRows * packed::kRowCodeBytes;
  static constexpr int kScalesAt = kChunks * kChunkBytes;
  static constexpr int kZeroPointsAt = kScalesAt + kBlocks * kTileRows * kScaleBytes;

  // Where a vector keeps the kVectorRun values from `column` of a span.
  static constexpr int kVectorRun = 4;
  static constexpr int vector_offset(unsigned column) {
    const unsigned chunk = column / 64;
    const unsigned line = column / 16 % 2;
    const unsigned half = column / 32 % 2;
    const unsigned lane = chunk % 2 * 2 + column / (kThroughFp8 ? 8 : 4) % 2;
    const unsigned quad = column / (kThroughFp8 ? 4 : 8) % 2;
    return (chunk / 2 * 2 + line) * kVectorLineBytes + (half * 4 + lane) * 16 + quad * 8;
  }

  static uint32_t load_row_scale(const Params& params, const Matrix& matrix, int expert, int row) {
    return static_cast<const uint8_t*>(
        matrix.data)[expert * matrix.batch_stride_bytes + params.exponents_offset + row];
  }
  static float row_scale(uint32_t stored) { return F::template row_factor<kDecoded>(stored); }

  // Where this lane copies a tile of expert 0 from.
  class Source {
   public:
    Source() = default;
    Source(const Params& params, const Matrix& matrix, unsigned first_row) {
      const unsigned lane = thread_again() % kWarpLanes;
      const int row = first_row % packed::kPanelRows;
      const unsigned panel =
          first_row / packed::kPanelRows * blocks().chunk_offset(chunks_of(params));
      const unsigned side = panel + blocks().side_offset(0);
      const char* data = static_cast<const char*>(matrix.data);
      codes_ = data + (panel + lane / 16 * blocks().chunk_offset(1) +
                       packed::word_offset(row, 0, 0) + lane % 16 * 16);
      scales_ = data + (side + lane / kScaleLanes * kBlockBytes + blocks().scales_offset(row) +
                        lane % kScaleLanes * 16);
      zero_points_ =
          data + (side + lane / 2 * kBlockBytes + blocks().zero_points_offset(row) + lane % 2 * 4);
    }

    Source of_expert(const Matrix& matrix, uint32_t expert) const {
      Source moved = *this;
      moved.codes_ += expert * matrix.batch_stride_bytes;
      moved.scales_ += expert * matrix.batch_stride_bytes;
      moved.zero_points_ += expert * matrix.batch_stride_bytes;
      return moved;
    }

    // Chunks past the row's end become zeros, which decode to finite numbers and meet zeros.
    void copy(const Params& params, const Matrix& /*matrix*/, unsigned step, uint32_t unit) const {
      const int lane = lane_index();
      const int left = chunks_of(params) - step * kChunks;
      const uint64_t offset = uint64_t{step} * (kBlocks * kBlockBytes);
      const uint32_t to = (unit + lane * 16) ^ lane / 16 * 64;
#pragma unroll
      for (int chunk = 0; chunk < kChunks; chunk += 2) {
        ptx::copy_async_once(to + chunk * kChunkBytes,
                             codes_ + offset + blocks().chunk_offset(chunk),
                             chunk + lane / 16 < left);
      }
      ptx::copy_async_if<16>(unit + kScalesAt + lane * 16, scales_ + offset,
                             lane < kBlocks * kScaleLanes,
                             lane / kScaleLanes * kBlockChunks < left);
      if constexpr (F::kHasZeroPoints) {
        ptx::copy_async_if<4>(unit + kZeroPointsAt + lane * 4, zero_points_ + offset,
                              lane < kBlocks * 2, lane / 2 * kBlockChunks < left);
      }
    }

   private:
    static constexpr int kScaleLanes = kTileRows * kScaleBytes / 16;  // for each block

    static unsigned chunks_of(const Params& params) {
      return (params.columns + packed::kChunkColumns - 1U) / packed::kChunkColumns;
    }

    const char* codes_;
    const char* scales_;
    const char* zero_points_;
  };

  // The product of row lane / 4 and vector lane % 4. `vector` is where this lane reads.
  static float multiply(uint32_t unit, uint32_t vector) {
    static_assert(!F::template kDecodeReadsExponent<kDecoded>);
    const unsigned lane = lane_index();
    const unsigned odd = lane % 4 / 2;
    const uint32_t codes = unit + odd * kChunkBytes + ((lane / 4 * 32 + lane % 2 * 16) ^ odd * 64);
    Products<kElement> products;
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const uint4 words = ptx::load_shared16(codes + 2 * i * kChunkBytes);
      const formats::ChunkScales scales = load_scales(unit, 2 * i + odd);
      uint32_t a[8];
      uint32_t b[8];
      F::template decode_chunk<kDecoded>({words.x, words.y}, scales, 0, a);
      F::template decode_chunk<kDecoded>({words.z, words.w}, scales, 0, b);
#pragma unroll
      for (int line = 0; line < 2; ++line) {
        uint32_t halves[2][4];
#pragma unroll
        for (int j = 0; j < 8; ++j) halves[j / 4][j % 4] = pair_of(a, b, line, j / 4, j % 4);
        products.add(halves[0], halves[1], vector + (2 * i + line) * kVectorLineBytes);
      }
    }
    return products.sum();
  }

  // Of row lane / 4.
  static formats::ChunkScales load_scales(uint32_t unit, unsigned block) {
    const unsigned row = block * kTileRows + static_cast<unsigned>(lane_index()) / 4;
    return load_chunk_scales<F, kScaleBytes>(unit + kScalesAt + row * kScaleBytes,
                                             unit + kZeroPointsAt + row);
  }

  // The inverse of vector_offset(), from the decoded registers of two lanes of the layout.
  static uint32_t pair_of(const uint32_t* a, const uint32_t* b, int line, int half, int pair) {
    if constexpr (kThroughFp8) {
      const uint32_t four = (pair < 2 ? a : b)[2 * half + line];
      return formats::widen_pair<kElement>(formats::E4M3{}, half_of(four, pair % 2));
    } else {
      return (pair % 2 == 0 ? a : b)[4 * half + 2 * line + pair / 2];
    }
  }
};

}  // namespace narrowmm::stages::decode
