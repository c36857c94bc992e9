// Units of 8- and 16-bit row-major weights, read in place: 256 bytes of each of a tile's rows.
//
//   [ 8 rows x 256 bytes, those of odd rows XORed with 64 | 8 rows x 2 x 4 bytes of scales ]
//
// Scales that change along a row take four bytes for 128 columns: one FP32 number, which multiplies
// sums, or four narrow ones, which multiply weights.
#pragma once

#include "cuda/kernels/decode/products.cuh"
#include "cuda/kernels/decode/schedule.cuh"
#include "numerics/pairs.h"

namespace narrowmm::stages::decode {

template <class F, Format kElement>
struct RowUnits {
  static constexpr int kRowBytes = 256;
  static constexpr int kScalesAt = kTileRows * kRowBytes;
  static constexpr int kScaleBytes = F::Scale::kBits / 8;
  static constexpr bool kScalesChange = F::kGroupSize != formats::kWholeRow;
  static constexpr bool kScalesSums = kScalesChange && kScaleBytes == 4;
  static constexpr bool kScalesWeights = kScalesChange && !kScalesSums;
  static_assert(!kScalesChange || (F::kBits == 8 && F::kGroupSize == 32 * kScaleBytes));

  // Where a vector keeps the four values from `column` of a span.
  static constexpr int vector_offset(unsigned column) {
    if constexpr (F::kBits == 16) return 2 * column;
    return column / 64 * kVectorLineBytes + (column / 8 % 2 * 4 + column / 16 % 4) * 16 +
           column % 8 * 2;
  }

  static uint32_t load_row_scale(const Params& /*params*/, const Matrix& matrix, int expert,
                                 int row) {
    if constexpr (kScalesChange || !F::kHasScales) {
      return 0;
    } else {
      return *scale_at(matrix, expert, row, 0);
    }
  }
  static float row_scale(uint32_t stored) {
    return kScalesChange || !F::kHasScales ? 1.0F : F::Scale::decode(stored);
  }

  static int stored_row(const Matrix& matrix, int row) {
    return matrix.row_map.first + row * matrix.row_map.step;
  }
  static auto scale_at(const Matrix& matrix, int expert, unsigned row, unsigned column) {
    const int scale_row =
        F::kGroupRows == 1 ? stored_row(matrix, row) : (row + matrix.row_phase) / F::kGroupRows;
    return static_cast<const typename F::Scale::Storage*>(matrix.scales) +
           expert * matrix.scale_batch_stride + scale_row * matrix.scale_row_stride +
           column / F::kGroupSize * matrix.scale_column_stride;
  }

  // Both matrices of a kernel have the same strides along rows and columns.
  class Source {
   public:
    void open(const Params& params, const Tile& tile, int step) {
      const Matrix& matrix = params.weights[tile.matrix].matrix;
      const unsigned lane = thread_again() % kWarpLanes;
      codes_ = static_cast<const char*>(matrix.data) +
               tile.group.expert() * matrix.batch_stride_bytes +
               stored_row(matrix, tile.first_row + lane / 16) * matrix.row_stride_bytes +
               (step * kRowBytes + lane % 16 * 16);
      if constexpr (kScalesChange) {
        scales_ = reinterpret_cast<const char*>(scale_at(matrix, tile.group.expert(),
                                                         tile.first_row + lane / 2 % kTileRows,
                                                         step * kRowBytes + lane % 2 * 128));
      }
      bytes_left_ = params.columns * (F::kBits / 8) - step * kRowBytes;
    }

    // What lies past the row's end becomes zeros.
    void copy_next(const Params& params, uint32_t unit) {
      const Matrix& matrix = params.weights[0].matrix;
      const int lane = lane_index();
      const uint32_t to = (unit + lane * 16) ^ lane / 16 * 64;
      const int64_t stride_bytes = matrix.row_map.step * matrix.row_stride_bytes;
#pragma unroll
      for (int row = 0; row < kTileRows; row += 2) {
        ptx::copy_async_once(to + row * kRowBytes, codes_ + row * stride_bytes,
                             lane % 16 * 16 < bytes_left_);
      }
      if constexpr (kScalesChange) {
        ptx::copy_async_if<4>(unit + kScalesAt + lane * 4, scales_, lane < 2 * kTileRows,
                              lane % 2 * 128 < bytes_left_);
        scales_ += 8 * matrix.scale_column_stride;
      }
      codes_ += kRowBytes;
      bytes_left_ -= kRowBytes;
    }

   private:
    const char* codes_;
    const char* scales_;
    int bytes_left_;
  };

  // The product of row lane / 4 and vector lane % 4. `vector` is where this lane reads.
  static float multiply(uint32_t unit, uint32_t vector) {
    const unsigned lane = lane_index();
    uint4 codes[4];
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      codes[i] = ptx::load_shared16(unit + lane / 4 * kRowBytes + lane % 4 * 16 +
                                    (i % 2 ^ lane / 4 % 2) * 64 + i / 2 * 128);
    }
    uint2 scales{};
    if constexpr (kScalesChange) scales = ptx::load_shared8(unit + kScalesAt + lane / 4 * 8);
    const float first = multiply_128_bytes(codes, scales.x, vector);
    return first + multiply_128_bytes(codes + 2, scales.y, vector + 2048 / F::kBits);
  }

  static float multiply_128_bytes(const uint4* codes, uint32_t scales, uint32_t vector) {
    Products<kElement> products;
    if constexpr (F::kBits == 16) {
      products.add({codes[0].x, codes[0].y, codes[0].z, codes[0].w},
                   {codes[1].x, codes[1].y, codes[1].z, codes[1].w}, vector);
    } else {
#pragma unroll
      for (int line = 0; line < 2; ++line) {
        const uint32_t words[] = {codes[line].x, codes[line].y, codes[line].z, codes[line].w};
        uint32_t halves[2][4];
#pragma unroll
        for (int i = 0; i < 8; ++i) {
          halves[i / 4][i % 4] = widen(words[i / 2] >> i % 2 * 16, scales >> line * 16);
        }
        products.add(halves[0], halves[1], vector + line * kVectorLineBytes);
      }
    }
    return kScalesSums ? products.sum() * formats::from_bits(scales) : products.sum();
  }

  // Of a line's two narrow scales, lanes 0 and 1 of a row take the first.
  static uint32_t widen(uint32_t two_codes, uint32_t two_scales) {
    const uint32_t pair = formats::widen_pair<kElement>(typename F::Element{}, two_codes);
    if constexpr (kScalesWeights) {
      const uint32_t own = formats::pick_bytes(two_scales, 0, lane_index() % 4 / 2 * 0x11);
      return formats::Pair<kElement>::multiply(
          pair, formats::widen_pair<kElement>(typename F::Scale{}, own));
    } else {
      return pair;
    }
  }
};

}  // namespace narrowmm::stages::decode
