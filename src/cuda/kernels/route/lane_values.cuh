// Loads a lane's run of logits or biases.
#pragma once

#include "cuda/kernels/common/float_access.cuh"

namespace narrowmm::stages {

// Widening is a separate step, so that all loads overlap.
// kVectors: the run is whole, and the array is aligned to 16 bytes.
template <int kValues, bool kVectors>
struct LaneValues {
  uint32_t bits[kValues] = {};  // with kVectors, four 16-bit values fill two of four places

  void load(Format format, const void* data, int first, int count) {
    constexpr int kStep = kVectors ? 4 : 1;
    if (format == Format::kFp32) {
      const uint32_t* own = static_cast<const uint32_t*>(data) + first;
#pragma unroll
      for (int i = 0; i < kValues; i += kStep) {
        if constexpr (kVectors) {
          const uint4 four = *reinterpret_cast<const uint4*>(own + i);
          bits[i] = four.x;
          bits[i + 1] = four.y;
          bits[i + 2] = four.z;
          bits[i + 3] = four.w;
        } else if (i < count) {
          bits[i] = own[i];
        }
      }
    } else {
      const uint16_t* own = static_cast<const uint16_t*>(data) + first;
#pragma unroll
      for (int i = 0; i < kValues; i += kStep) {
        if constexpr (kVectors) {
          const uint2 four = *reinterpret_cast<const uint2*>(own + i);
          bits[i] = four.x;
          bits[i + 1] = four.y;
        } else if (i < count) {
          bits[i] = own[i];
        }
      }
    }
  }

  void widen_to(Format format, float (&out)[kValues]) const {
    if (format == Format::kFp32) {
#pragma unroll
      for (int i = 0; i < kValues; ++i) out[i] = __uint_as_float(bits[i]);
    } else {
#pragma unroll
      for (int i = 0; i < kValues; ++i) {
        const uint32_t half =
            kVectors ? bits[i / 4 * 4 + i / 2 % 2] >> (i % 2 * 16) & 0xffff : bits[i];
        const float fp16 = formats::Float16::decode(half);
        out[i] = format == Format::kFp16 ? fp16 : __uint_as_float(half << 16);
      }
    }
  }
};

}  // namespace narrowmm::stages
