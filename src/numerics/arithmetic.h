// FP32 operations that give the same bits on the host and on the device. A device compiler never
// fuses these; a host compiler may, so rules that must match never add to an inexact product.
#pragma once

#include <cstdint>

namespace narrowmm::formats {

inline constexpr uint32_t kSignBit = 0x80000000U;
inline constexpr uint32_t kInfinityBits = 0x7F800000U;
inline constexpr uint32_t kNanBits = 0x7FFFFFFFU;  // the NaN that a GPU produces
inline constexpr float kLargestFloat = 3.402823466e38F;

#ifdef __CUDA_ARCH__
inline uint32_t to_bits(float x) { return __float_as_uint(x); }
inline float from_bits(uint32_t bits) { return __uint_as_float(bits); }
inline float add(float a, float b) { return __fadd_rn(a, b); }
inline float multiply(float a, float b) { return __fmul_rn(a, b); }
inline float divide(float a, float b) { return __fdiv_rn(a, b); }
inline float multiply_add(float a, float b, float c) { return __fmaf_rn(a, b, c); }
inline float round_to_even(float x) { return rintf(x); }
inline float complementary_erf(float x) { return erfcf(x); }
#else
inline uint32_t to_bits(float x) { return __builtin_bit_cast(uint32_t, x); }
inline float from_bits(uint32_t bits) { return __builtin_bit_cast(float, bits); }
inline float add(float a, float b) { return a + b; }
inline float multiply(float a, float b) { return a * b; }
inline float divide(float a, float b) { return a / b; }
inline float multiply_add(float a, float b, float c) { return __builtin_fmaf(a, b, c); }
inline float round_to_even(float x) { return __builtin_rintf(x); }
inline float complementary_erf(float x) { return __builtin_erfcf(x); }
#endif

// As integers, magnitudes order like the numbers, with Inf above them and NaN above Inf.
inline uint32_t magnitude_bits(float x) { return to_bits(x) & ~kSignBit; }
inline bool is_nan(float x) { return magnitude_bits(x) > kInfinityBits; }

// For a cast that saturates: Inf must not come out of it as an ordinary number. Keeps -0.
inline float infinity_to_nan(float x) {
#ifdef __CUDA_ARCH__
  return multiply_add(x, 0.0F, x);
#else
  return magnitude_bits(x) == kInfinityBits ? from_bits(kNanBits) : x;
#endif
}

// A NaN in `x` passes through both.
template <class T>
constexpr T at_most(T x, T bound) {
  return x > bound ? bound : x;
}
template <class T>
constexpr T at_least(T x, T bound) {
  return x < bound ? bound : x;
}

// 2^exponent, for exponents from -126 to 127.
inline float power_of_two(int exponent) {
  return from_bits(static_cast<uint32_t>(exponent + 127) << 23);
}

inline constexpr float kLog2E = 1.44269504F;

// e^x / 2^n, where n is x * kLog2E rounded to an integer.
inline float exponential_mantissa(float x, float n) {
  const float r = multiply_add(n, 2.12194440e-4F, multiply_add(n, -0.693359375F, x));
  float series = 1.0F / 5040;
  series = multiply_add(series, r, 1.0F / 720);
  series = multiply_add(series, r, 1.0F / 120);
  series = multiply_add(series, r, 1.0F / 24);
  series = multiply_add(series, r, 1.0F / 6);
  series = multiply_add(series, r, 0.5F);
  series = multiply_add(series, r, 1.0F);
  return multiply_add(series, r, 1.0F);
}

// e^x within 2 units in the last place.
inline float exponential(float x) {
  if (is_nan(x)) return x;
  x = at_most(at_least(x, -105.0F), 89.0F);  // past these the result is 0 and Inf
  const float n = round_to_even(multiply(x, kLog2E));
  const float series = exponential_mantissa(x, n);
  const int half = static_cast<int>(n) / 2;
  return multiply(multiply(series, power_of_two(half)), power_of_two(static_cast<int>(n) - half));
}

inline float sigmoid(float x) { return divide(1.0F, add(1.0F, exponential(-x))); }

}  // namespace narrowmm::formats
