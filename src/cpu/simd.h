// Compiler vectors, and the choice of instruction set at run time.
#pragma once

#include <cstdint>
#include <cstring>

namespace narrowmm::cpu {

inline constexpr int kLanes = 8;
using Floats = float __attribute__((vector_size(4 * kLanes)));
using Words = uint32_t __attribute__((vector_size(4 * kLanes)));

template <class T>
T load_unaligned(const void* source) {
  T value;
  std::memcpy(&value, source, sizeof(T));
  return value;
}

template <class T>
void store_unaligned(void* target, const T& value) {
  std::memcpy(target, &value, sizeof(T));
}

// Each lane's entry of a table of 16. Only the low 4 bits of an index count.
inline Floats look_up(const Floats (&table)[2], Words index) {
#ifdef __clang__
  Floats result{};
  for (int i = 0; i < kLanes; ++i) result[i] = table[index[i] / kLanes % 2][index[i] % kLanes];
  return result;
#else
  return __builtin_shuffle(table[0], table[1], index);
#endif
}

inline Words permute(Words words, Words sources) {
#ifdef __clang__
  Words result{};
  for (int i = 0; i < kLanes; ++i) result[i] = words[sources[i]];
  return result;
#else
  return __builtin_shuffle(words, sources);
#endif
}

#ifdef __x86_64__
template <class Body>
[[gnu::target("avx2,fma"), gnu::flatten]] void run_with_avx2(const Body& body) {
  body();
}
#endif

// Runs `body`, and all that it calls in this source file, compiled for the best vectors of this
// CPU. Unlike target_clones it needs no ifunc, which thread sanitizers and some C libraries lack.
template <class Body>
void vectorized(const Body& body) {
#ifdef __x86_64__
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) return run_with_avx2(body);
#endif
  body();
}

}  // namespace narrowmm::cpu
