// What a decode kernel fixes at compile time.
#pragma once

#include "cuda/kernels/decode/bare_units.cuh"
#include "cuda/kernels/decode/row_units.cuh"

namespace narrowmm::stages::decode {

template <Format kWeights, Layout kLayout, int kScaleColumns, Format kElement>
constexpr auto units_of() {
  if constexpr (formats::TraitOf<kWeights>::kDecodeRounds) {
    return BareUnits<formats::TraitOf<kWeights>, kLayout, kScaleColumns, kElement>{};
  } else if constexpr (formats::is_packed(kLayout)) {
    return PackedUnits<formats::TraitOf<kWeights>, kLayout, kScaleColumns, kElement>{};
  } else {
    return RowUnits<formats::TraitOf<kWeights>, kScaleColumns, kElement>{};
  }
}

// Vectors arrive in kInputFormat, and meet the weights in kElementFormat.
template <Format kWeights, int kLayout, int kScaleColumns, int kMatrixCount, Format kInputFormat,
          Format kElementFormat, int kWarpCount, int kRingDepth, int kRegisterCount>
struct Variant {
  using Units =
      decltype(units_of<kWeights, static_cast<Layout>(kLayout), kScaleColumns, kElementFormat>());

  static constexpr int kMatrices = kMatrixCount;
  static constexpr Format kInput = kInputFormat;
  static constexpr Format kElement = kElementFormat;
  static constexpr bool kScalesVectors = kElement == Format::kFp16;

  static constexpr int kWarps = kWarpCount;
  static constexpr int kThreads = kWarps * kWarpLanes;
  static constexpr int kRegisters = kRegisterCount;
  static constexpr int kDepth = kRingDepth;
  static constexpr int kUnitColumns = unit_columns(kWeights);
  static constexpr int kUnitBytes = unit_bytes(kWeights);
  static constexpr int kRingBytes = ring_bytes(kWeights, kWarps, kDepth);
};

}  // namespace narrowmm::stages::decode
