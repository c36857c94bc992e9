// Measures and encodes a chunk of values that one thread holds.
#pragma once

#include "cuda/kernels/quantize/code_chunks.cuh"

namespace narrowmm::stages {

using formats::BlockScale;
using formats::GlobalScale;

template <class F, class Values>
Chunk<F::kBits> encode_each(const Values& values, BlockScale block) {
  Chunk<F::kBits> chunk{};
#pragma unroll
  for (int i = 0; i < kChunkValues; ++i) chunk.put(i, F::encode(values[i], block));
  return chunk;
}

template <class F, class Values>
__noinline__ Chunk<F::kBits> encode_out_of_line(Values values, BlockScale block) {
  return encode_each<F>(values, block);
}

// Whether nothing overflows in encode_quotients(). `largest` bounds the magnitudes' bits.
inline bool divides_by_reciprocal(float scale, uint32_t largest) {
  return scale > 0x1p-60f && scale < 0x1p60f && largest < formats::to_bits(0x1p60f);
}

// One reciprocal and a correction by the exact remainder give the division's own quotients. The
// signs are arranged to keep -0.
class Divisor {
 public:
  explicit Divisor(float value) : value_(value), reciprocal_(reciprocal_in_range(value)) {}

  float value() const { return value_; }
  float quotient(float dividend) const {
    const float estimate = formats::multiply(dividend, reciprocal_);
    const float excess = formats::multiply_add(estimate, value_, -dividend);
    return formats::multiply_add(-excess, reciprocal_, estimate);
  }

 private:
  float value_;
  float reciprocal_;
};

template <class F, class Values>
Chunk<F::kBits> encode_quotients(const Values& values, float scale) {
  const Divisor divisor(scale);
  const auto quotient = [&](int i) { return divisor.quotient(values[i]); };
  Chunk<F::kBits> chunk{};
#pragma unroll
  for (int i = 0; i < kChunkValues; i += 2) {
    chunk.put(i, F::Element::encode_pair(quotient(i), quotient(i + 1)));
  }
  return chunk;
}

// F::encode on a chunk.
template <class F, class Values>
Chunk<F::kBits> encode_chunk(const Values& values, uint32_t largest, BlockScale block) {
  if constexpr (F::kFp8Scaling != formats::Fp8Scaling::kNone) {
    if (!divides_by_reciprocal(block.factor, largest)) return encode_out_of_line<F>(values, block);
    return encode_quotients<F>(values, block.factor);
  } else {
    return encode_each<F>(values, block);
  }
}

// The extent of 16-bit values, two at a time: magnitudes order like integers in either format.
template <Format kIn>
uint32_t measure_narrow(const RawFloats<kIn, kChunkValues>& raw) {
  uint32_t pair = 0;
#pragma unroll
  for (const uint32_t word : raw.words) pair = __vmaxu2(pair, word & 0x7fff7fffu);
  return formats::magnitude_bits(widen(kIn, at_least(pair >> 16, pair & 0xffff)));
}

}  // namespace narrowmm::stages
