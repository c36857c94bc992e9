// Units of packed weights whose scales are applied to sums, because 16 bits cannot hold a code
// times its scale.
//
// A row's four lanes all read the same chunk, so each half of an MMA lies under one scale.
#pragma once

#include "cuda/kernels/decode/packed_units.cuh"

namespace narrowmm::stages::decode {

template <class F, Layout kLayout, int kScaleColumns, Format kElement>
struct BareUnits : PackedUnits<F, kLayout, kScaleColumns, kElement> {
  using Packed = PackedUnits<F, kLayout, kScaleColumns, kElement>;
  using BlockProducts = Products<kElement, Packed::kBlockChunks>;

  static constexpr int kVectorRun = 2;
  static constexpr int vector_offset(unsigned column) {
    const unsigned lane = column / (Packed::kThroughFp8 ? 4 : 2) % 4;
    const unsigned pair = column / 16 % 2 * 2 + column / (Packed::kThroughFp8 ? 2 : 8) % 2;
    return (column / 32 * 4 + lane) * 16 + pair * 4;
  }

  static float row_scale(uint32_t /*stored*/) { return F::template kBareFactor<Packed::kDecoded>; }

  static float multiply(uint32_t unit, uint32_t vector) {
    float total = 0;
#pragma unroll
    for (int block = 0; block < Packed::kBlocks; ++block) {
      const formats::ChunkScales scales = Packed::load_scales(unit, block);
      BlockProducts products;
#pragma unroll
      for (int i = 0; i < Packed::kBlockChunks; ++i)
        add_chunk(products, unit, vector, block * Packed::kBlockChunks + i, scales);
      if constexpr (Packed::kLong) {
        total = __fmaf_rn(products.sum(), F::scale_of(scales, 0), total);
      } else {
#pragma unroll
        for (int half = 0; half < 2; ++half)
          total = __fmaf_rn(products.sum_of_half(half), F::scale_of(scales, half), total);
      }
    }
    return total;
  }

 private:
  static void add_chunk(BlockProducts& products, uint32_t unit, uint32_t vector, int chunk,
                        formats::ChunkScales scales) {
    const uint2 words =
        ptx::load_shared8(unit + chunk * Packed::kChunkBytes + (lane_index() * 8 ^ chunk % 2 * 64));
    uint32_t decoded[8];
    F::template decode_bare<Packed::kDecoded>(words, scales, decoded);
    uint32_t halves[2][4];
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      halves[i / 4][i % 4] =
          Packed::kThroughFp8
              ? formats::widen_pair<kElement>(formats::E4M3{}, half_of(decoded[i / 2], i % 2))
              : decoded[i];
    }
    products.add(halves[0], halves[1], vector + chunk * kVectorLineBytes);
  }
};

}  // namespace narrowmm::stages::decode
