// Units of 8- and 16-bit row-major weights, read in place: 256 bytes of each of a tile's rows.
//
//   [ 8 rows x 256 bytes, those of odd rows XORed with 64 | 8 rows x 2 x 4 bytes of scales ]
//
// Scales that change along a row take four bytes for 128 columns: one FP32 number, which multiplies
// sums, or four narrow ones, which multiply weights.
#pragma once

#include "cuda/kernels/decode/block.cuh"
#include "cuda/kernels/decode/products.cuh"
#include "cuda/kernels/ptx/memory.cuh"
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

  // Where this lane copies a tile of expert 0 from.
  class Source {
   public:
    Source() = default;
    Source(const Params& /*params*/, const Matrix& matrix, unsigned first_row) {
      const unsigned lane = thread_again() % kWarpLanes;
      codes_ = static_cast<const char*>(matrix.data) +
               stored_row(matrix, first_row + lane / 16) * matrix.row_stride_bytes + lane % 16 * 16;
      if constexpr (kScalesChange) {
        scales_ = scale_at(matrix, 0, first_row + lane / 2 % kTileRows, lane % 2 * 128);
      }
    }

    Source of_expert(const Matrix& matrix, uint32_t expert) const {
      Source moved = *this;
      moved.codes_ += expert * matrix.batch_stride_bytes;
      if constexpr (kScalesChange) moved.scales_ += expert * matrix.scale_batch_stride;
      return moved;
    }

    // Of `matrix`, only the strides along rows and columns are read. What lies past the row's end
    // becomes zeros.
    void copy(const Params& params, const Matrix& matrix, unsigned step, uint32_t unit) const {
      const int lane = lane_index();
      const int left = params.columns * (F::kBits / 8) - step * kRowBytes;
      const uint32_t to = (unit + lane * 16) ^ lane / 16 * 64;
      const int64_t stride_bytes = matrix.row_map.step * matrix.row_stride_bytes;
#pragma unroll
      for (int row = 0; row < kTileRows; row += 2) {
        ptx::copy_async_once(to + row * kRowBytes, codes_ + step * kRowBytes + row * stride_bytes,
                             lane % 16 * 16 < left);
      }
      if constexpr (kScalesChange) {
        ptx::copy_async_if<4>(
            unit + kScalesAt + lane * 4,
            scales_ + step * (kRowBytes / F::kGroupSize) * matrix.scale_column_stride,
            lane < 2 * kTileRows, lane % 2 * 128 < left);
      }
    }

   private:
    const char* codes_;
    const typename F::Scale::Storage* scales_;
  };

  // The product of row lane / 4 and vector lane % 4. `vector` is where this lane reads.
  static float multiply(uint32_t unit, uint32_t vector) {
    const float first = multiply_128_bytes(unit, 0, vector);
    return first + multiply_128_bytes(unit, 1, vector + 2048 / F::kBits);
  }

  static float multiply_128_bytes(uint32_t unit, int half, uint32_t vector) {
    const unsigned lane = lane_index();
    const uint32_t own = unit + lane / 4 * kRowBytes + lane % 4 * 16 + lane / 4 % 2 * 64;
    const uint4 codes[] = {ptx::load_shared16(own + half * 128),
                           ptx::load_shared16((own ^ 64) + half * 128)};
    const uint32_t scales =
        kScalesChange ? ptx::load_shared<4>(unit + kScalesAt + lane / 4 * 8 + half * 4) : 0;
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
          halves[i / 4][i % 4] = widen(half_of(words[i / 2], i % 2), scales >> line * 16);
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
