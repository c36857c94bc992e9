// Where a struct of kernel parameters keeps its pointers.
#pragma once

#include <array>
#include <cstdint>
#include <cstring>
#include <type_traits>
#include <utility>
#include <vector>

// Leaving the inner braces out is what reaches the fields of nested structs and arrays.
#pragma GCC diagnostic push
#pragma GCC diagnostic ignored "-Wmissing-braces"

namespace narrowmm::cuda {
namespace fields {

// Initialises any one scalar: a pointer to all ones, another to zero.
struct Marker {
  template <class T>
  requires std::is_scalar_v<T>
  operator T() const {  // NOLINT(google-explicit-constructor)
    if constexpr (std::is_pointer_v<T>) return reinterpret_cast<T>(UINTPTR_MAX);
    return T{};
  }
};

template <size_t>
using MarkerFor = Marker;

template <class Params, size_t... kIndices>
constexpr bool takes(std::index_sequence<kIndices...> /*markers*/) {
  return requires { Params{MarkerFor<kIndices>{}...}; };
}

// The number of scalars in Params, by bisection.
template <class Params, size_t kLeast = 0, size_t kMost = sizeof(Params)>
constexpr size_t count() {
  constexpr size_t kMiddle = (kLeast + kMost + 1) / 2;
  if constexpr (kLeast == kMost) {
    return kLeast;
  } else if constexpr (takes<Params>(std::make_index_sequence<kMiddle>())) {
    return count<Params, kMiddle, kMost>();
  } else {
    return count<Params, kLeast, kMiddle - 1>();
  }
}

template <class Params, size_t... kIndices>
std::vector<size_t> marked_offsets(std::index_sequence<kIndices...> /*markers*/) {
  static const Params marked{MarkerFor<kIndices>{}...};  // static, so that its padding is zero
  std::array<uintptr_t, sizeof(Params) / sizeof(uintptr_t) + 1> words{};
  std::memcpy(words.data(), &marked, sizeof(Params));
  std::vector<size_t> offsets;
  for (size_t i = 0; i < words.size(); ++i) {
    if (words[i] == UINTPTR_MAX) offsets.push_back(i * sizeof(uintptr_t));
  }
  return offsets;
}

}  // namespace fields

// In bytes. Params holds only scalars, and plain structs and arrays of them.
template <class Params>
const std::vector<size_t>& address_fields() {
  static const auto* const offsets = new std::vector(
      fields::marked_offsets<Params>(std::make_index_sequence<fields::count<Params>()>()));
  return *offsets;
}

}  // namespace narrowmm::cuda

#pragma GCC diagnostic pop
