// Units of 8- and 16-bit row-major weights, read in place: 256 bytes of each of a tile's rows.
//
//   [ 8 rows x 256 bytes, swizzled | 8 rows x 2, 4 or 8 words of scales ]
//
// Of scales that change along a row, a word is one FP32 number, which multiplies sums, or four
// narrow ones, which multiply weights.
#pragma once

#include "cuda/kernels/decode/block.cuh"
#include "cuda/kernels/decode/products.cuh"
#include "cuda/kernels/ptx/memory.cuh"
#include "numerics/pairs.h"

namespace narrowmm::stages::decode {

template <class F, int kScaleColumns, Format kElement>
struct RowUnits {
  static constexpr int kRowBytes = 256;
  static constexpr int kScalesAt = kTileRows * kRowBytes;
  static constexpr int kScaleBytes = F::Scale::kBits / 8;
  static constexpr bool kScalesChange = kScaleColumns != formats::kWholeRow;
  static constexpr bool kScalesSums = kScalesChange && kScaleBytes == 4;
  static constexpr bool kScalesWeights = kScalesChange && !kScalesSums;
  static constexpr int kWordColumns = kScalesSums ? kScaleColumns : 128;
  static constexpr int kScaleWords = kRowBytes / kWordColumns;  // of a row
  static constexpr int kParts = kScaleWords == 2 ? 2 : 4;       // of a row, each summed apart
  // The two halves of an MMA are then two groups, of which a lane reads 8 bytes each.
  static constexpr bool kScalesHalves = kWordColumns == 32;
  static_assert(!kScalesChange || (F::kBits == 8 && (kScalesSums || kScaleColumns == 32)));

  // What a row's bytes are XORed with, so that those which are read together lie in other banks.
  static constexpr uint32_t swizzle(unsigned row) {
    return row % 2 * 64 + (kScalesHalves ? row / 2 % 2 * 32 : 0);
  }

  // Where a vector keeps the kVectorRun values from `column` of a span.
  static constexpr int kVectorRun = 4;
  static constexpr int vector_offset(unsigned column) {
    if constexpr (F::kBits == 16 || kScalesHalves) return 2 * column;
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
           column / kScaleColumns * matrix.scale_column_stride;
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
        scales_ = scale_at(matrix, 0, first_row + lane / kParts % kTileRows,
                           lane % kParts * kWordColumns);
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
      const uint32_t to = (unit + lane * 16) ^ swizzle(lane / 16);
      const int64_t stride_bytes = matrix.row_map.step * matrix.row_stride_bytes;
#pragma unroll
      for (int row = 0; row < kTileRows; row += 2) {
        ptx::copy_async_once((to ^ swizzle(row)) + row * kRowBytes,
                             codes_ + step * kRowBytes + row * stride_bytes, lane % 16 * 16 < left);
      }
      if constexpr (kScalesChange) {
#pragma unroll
        for (int first = 0; first < kScaleWords; first += kParts) {
          const int word = first + lane % kParts;
          const unsigned scale = step * (kRowBytes / kScaleColumns) + first;
          ptx::copy_async_if<4>(unit + kScalesAt + (lane / kParts * kScaleWords + word) * 4,
                                scales_ + scale * matrix.scale_column_stride,
                                lane < kParts * kTileRows, word * kWordColumns < left);
        }
      }
    }

   private:
    const char* codes_;
    const typename F::Scale::Storage* scales_;
  };

  // The product of row lane / 4 and vector lane % 4. `vector` is where this lane reads.
  static float multiply(uint32_t unit, uint32_t vector) {
    float total = multiply_part(unit, 0, vector);
#pragma unroll
    for (int part = 1; part < kParts; ++part)
      total += multiply_part(unit, part, vector + part * 4096 / F::kBits / kParts);
    return total;
  }

  // This lane's 16 bytes out of the `line`-th 64 of its row.
  static uint4 load_line(uint32_t unit, int line) {
    const unsigned lane = lane_index();
    const uint32_t own =
        unit + lane / 4 * kRowBytes + lane % 4 * (kScalesHalves ? 8 : 16) + swizzle(lane / 4);
    const uint32_t at = own ^ line % 2 * 64;
    if constexpr (kScalesHalves) {
      const uint2 low = ptx::load_shared8(at + line / 2 * 128);
      const uint2 high = ptx::load_shared8((at ^ 32) + line / 2 * 128);
      return {low.x, low.y, high.x, high.y};
    } else {
      return ptx::load_shared16(at + line / 2 * 128);
    }
  }

  static float multiply_part(uint32_t unit, int part, uint32_t vector) {
    constexpr int kLines = 4 / kParts;
    uint4 codes[kLines];
#pragma unroll
    for (int line = 0; line < kLines; ++line) codes[line] = load_line(unit, part * kLines + line);
    const uint32_t scales_at =
        unit + kScalesAt + (lane_index() / 4 * kScaleWords + part * kScaleWords / kParts) * 4;
    uint2 scales{};
    if constexpr (kScalesHalves) {
      scales = ptx::load_shared8(scales_at);
    } else if constexpr (kScalesChange) {
      scales.x = ptx::load_shared<4>(scales_at);
    }
    Products<kElement> products;
    if constexpr (F::kBits == 16) {
      products.add({codes[0].x, codes[0].y, codes[0].z, codes[0].w},
                   {codes[1].x, codes[1].y, codes[1].z, codes[1].w}, vector);
    } else {
#pragma unroll
      for (int line = 0; line < kLines; ++line) {
        const uint32_t words[] = {codes[line].x, codes[line].y, codes[line].z, codes[line].w};
        uint32_t halves[2][4];
#pragma unroll
        for (int i = 0; i < 8; ++i) {
          halves[i / 4][i % 4] = widen(half_of(words[i / 2], i % 2), scales.x >> line * 16);
        }
        products.add(halves[0], halves[1], vector + line * kVectorLineBytes);
      }
    }
    if constexpr (kScalesHalves) {
      return __fmaf_rn(products.sum_of_half(0), formats::from_bits(scales.x),
                       products.sum_of_half(1) * formats::from_bits(scales.y));
    }
    return kScalesSums ? products.sum() * formats::from_bits(scales.x) : products.sum();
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
