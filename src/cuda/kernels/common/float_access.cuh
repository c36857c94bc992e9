// Loads and stores of FP32, BF16 and FP16 values, singly or 16 bytes at a time.
#pragma once

#include "cuda/kernels/ptx/vectors.cuh"
#include "numerics/addressing.h"

namespace narrowmm::stages {

constexpr int float_bytes(Format format) { return format == Format::kFp32 ? 4 : 2; }

inline char* row_address(const Matrix& matrix, int64_t batch, int64_t row) {
  return static_cast<char*>(matrix.data) + batch * matrix.batch_stride_bytes +
         formats::stored_row(matrix.row_map, row) * matrix.row_stride_bytes;
}

inline bool is_aligned(const void* address, int bytes) {
  return reinterpret_cast<uint64_t>(address) % bytes == 0;
}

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

// The values of a run that lie inside their row. Ragged and unaligned runs are handled out of line,
// which keeps the usual path short in the instruction cache.
struct Part {
  int begin;
  int end;

  template <int kCount>
  static Part of(int64_t column, int64_t columns) {
    return {static_cast<int>(formats::at_least<int64_t>(-column, 0)),
            static_cast<int>(formats::at_most<int64_t>(columns - column, kCount))};
  }
  bool has(int i) const { return i >= begin && i < end; }
};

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
    *this = {};
    if (column >= 0 && column + kCount <= columns && is_aligned(address, 16)) {
      load_words<false>(words, address);
    } else if (column < columns) {
      *this = load_part(address, Part::of<kCount>(column, columns));
    }
  }

  static __noinline__ RawFloats load_part(const void* address, Part part) {
    RawFloats raw{};
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      if (part.has(i))
        raw.words[i / kPerWord] |= load_bits(kFormat, address, i) << (i % kPerWord * 16);
    }
    return raw;
  }

  float operator[](int i) const {
    const uint32_t word = words[i / kPerWord];
    if (kFormat == Format::kBf16 && i % 2 == 1) return __uint_as_float(word & 0xffff0000u);
    return widen(kFormat, word >> (i % kPerWord * 16));
  }
};

template <int kCount>
struct Floats {
  float values[kCount];

  float& operator[](int i) { return values[i]; }
  float operator[](int i) const { return values[i]; }
};

template <int kCount>
__noinline__ void store_part(Format format, void* address, Part part, Floats<kCount> values) {
#pragma unroll
  for (int i = 0; i < kCount; ++i) {
    if (part.has(i)) store_float(format, address, i, values[i]);
  }
}

// Stores the values that fall inside [0, columns) of the row.
template <int kCount>
void store_floats(Format format, void* row, int64_t column, int64_t columns,
                  const Floats<kCount>& values) {
  char* address = static_cast<char*>(row) + column * float_bytes(format);
  if (column < 0 || column + kCount > columns || !is_aligned(address, 16)) {
    store_part(format, address, Part::of<kCount>(column, columns), values);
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
