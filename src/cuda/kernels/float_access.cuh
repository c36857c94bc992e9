// Loads and stores of FP32, BF16 and FP16 values, singly or 16 bytes at a time.
#pragma once

#include "cuda/kernels/stage_ptx.cuh"
#include "formats/addressing.h"

namespace narrowmm::stages {

constexpr int float_bytes(Format format) { return format == Format::kFp32 ? 4 : 2; }

inline char* row_address(const Matrix& matrix, int64_t batch, int64_t row) {
  return static_cast<char*>(matrix.data) + batch * matrix.batch_stride_bytes +
         formats::stored_row(matrix.row_map, row) * matrix.row_stride_bytes;
}

inline bool is_aligned(const void* address, int bytes) {
  return reinterpret_cast<uint64_t>(address) % bytes == 0;
}

// For rare cases, where inline divisions would only crowd the instruction cache.
inline __noinline__ float divide_out_of_line(float a, float b) { return formats::divide(a, b); }

// `bits` holds the value in its low bytes.
inline float widen(Format format, uint32_t bits) {
  if (format == Format::kFp16) return formats::Float16::decode(bits & 0xffff);
  return __uint_as_float(format == Format::kBf16 ? bits << 16 : bits);
}

inline uint32_t round_pair(Format format, float low, float high) {
  return format == Format::kBf16 ? round_to_bf16_pair(low, high) : round_to_fp16_pair(low, high);
}

inline uint32_t load_bits(Format format, const void* data, int64_t index) {
  return format == Format::kFp32 ? static_cast<const uint32_t*>(data)[index]
                                 : static_cast<const uint16_t*>(data)[index];
}

inline void store_float(Format format, void* data, int64_t index, float value) {
  if (format == Format::kFp32) {
    static_cast<float*>(data)[index] = value;
  } else {
    static_cast<uint16_t*>(data)[index] = static_cast<uint16_t>(round_pair(format, value, 0));
  }
}

// `address` is a multiple of 16. Streamed data is the first to leave the caches.
template <bool kStreamed, int kWords>
void load_words(uint32_t (&words)[kWords], const void* address) {
#pragma unroll
  for (int i = 0; i < kWords; i += 4) {
    const uint4* source = static_cast<const uint4*>(address) + i / 4;
    const uint4 vector = kStreamed ? __ldcs(source) : *source;
    words[i] = vector.x;
    words[i + 1] = vector.y;
    words[i + 2] = vector.z;
    words[i + 3] = vector.w;
  }
}

// kCount neighbouring values as they lie in memory. Widening them is a separate step, so that a
// thread can start all its loads before it waits for one.
template <Format kFormat, int kCount>
struct RawFloats {
  static constexpr int kPerWord = 4 / float_bytes(kFormat);
  static constexpr int kWords = kCount / kPerWord;
  uint32_t words[kWords];

  // Values outside [0, columns) of the row are zeros.
  void load(const void* row, int64_t column, int64_t columns) {
    const char* address = static_cast<const char*>(row) + column * float_bytes(kFormat);
    if (column >= 0 && column + kCount <= columns && is_aligned(address, 16)) {
      return load_words<false>(words, address);
    }
#pragma unroll
    for (int i = 0; i < kWords; ++i) words[i] = 0;
    if (column >= columns || column + kCount <= 0) return;
    const int begin = column < 0 ? static_cast<int>(-column) : 0;
    const int end = column + kCount > columns ? static_cast<int>(columns - column) : kCount;
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      if (i < begin || i >= end) continue;
      words[i / kPerWord] |= load_bits(kFormat, address, i) << (i % kPerWord * 16);
    }
  }

  float operator[](int i) const {
    const uint32_t word = words[i / kPerWord];
    if (kFormat == Format::kBf16 && i % 2 == 1) return __uint_as_float(word & 0xffff0000u);
    return widen(kFormat, word >> (i % kPerWord * 16));
  }
};

// Stores the values that fall inside [0, columns) of the row.
template <int kCount>
void store_floats(Format format, void* row, int64_t column, int64_t columns,
                  const float (&values)[kCount]) {
  char* address = static_cast<char*>(row) + column * float_bytes(format);
  if (column < 0 || column + kCount > columns || !is_aligned(address, 16)) {
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      if (column + i >= 0 && column + i < columns) store_float(format, address, i, values[i]);
    }
  } else if (format == Format::kFp32) {
#pragma unroll
    for (int i = 0; i < kCount; i += 4) {
      reinterpret_cast<float4*>(address)[i / 4] = {values[i], values[i + 1], values[i + 2],
                                                   values[i + 3]};
    }
  } else {
#pragma unroll
    for (int i = 0; i < kCount; i += 8) {
      const auto pair = [&](int j) { return round_pair(format, values[i + j], values[i + j + 1]); };
      reinterpret_cast<uint4*>(address)[i / 8] = {pair(0), pair(2), pair(4), pair(6)};
    }
  }
}

}  // namespace narrowmm::stages
