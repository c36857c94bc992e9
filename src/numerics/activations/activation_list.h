// Every activation, and the ways to get from an ActivationKind to its trait.
#pragma once

#include "numerics/activations/geglu.h"
#include "numerics/activations/geglu_tanh.h"
#include "numerics/activations/gelu.h"
#include "numerics/activations/gelu_tanh.h"
#include "numerics/activations/identity.h"
#include "numerics/activations/relu2.h"
#include "numerics/activations/situ.h"
#include "numerics/activations/swiglu.h"
#include "numerics/activations/swiglu_step.h"

namespace narrowmm::formats {

template <class First, class... Rest>
struct ActivationList {
  static constexpr int kCount = 1 + sizeof...(Rest);

  template <int kPlace>
  static constexpr auto at() {
    if constexpr (kPlace == 0) {
      return First{};
    } else {
      return ActivationList<Rest...>::template at<kPlace - 1>();
    }
  }

  template <class Visitor>
  static constexpr auto visit(int place, Visitor&& visitor) {
    if constexpr (sizeof...(Rest) != 0) {
      if (place != 0) return ActivationList<Rest...>::visit(place - 1, visitor);
    }
    return visitor(First{});
  }
};

// An ActivationKind is a place in this list, so new ones go at its end.
using AllActivations =
    ActivationList<Identity, Swiglu, Geglu, GegluTanh, Gelu, GeluTanh, Relu2, Situ, SwigluStep>;

inline constexpr int kActivationCount = AllActivations::kCount;

template <ActivationKind kKind>
using ActivationOf = decltype(AllActivations::at<static_cast<int>(kKind)>());

// Returns visitor(A{}) for the trait A of a kind below kActivationCount.
template <class Visitor>
constexpr auto visit_activation(ActivationKind kind, Visitor&& visitor) {
  return AllActivations::visit(static_cast<int>(kind), visitor);
}

// A trait's constants at run time.
struct ActivationInfo {
  const char* name;
  bool gated;
  bool identity;
  Takes alpha;
  Takes beta;
  Takes limit;
};

constexpr ActivationInfo activation_info(ActivationKind kind) {
  return visit_activation(kind, [](auto trait) {
    using A = decltype(trait);
    return ActivationInfo{A::kName, A::kGated, A::kIdentity, A::kAlpha, A::kBeta, A::kLimit};
  });
}

#ifdef __CUDA_ARCH__
// Only a gated activation reads `gate`. See trait.h for kPlain.
template <ActivationKind kKind, bool kPlain = false>
float fast_activation(float gate, float up, const ActivationNumbers& numbers) {
  return ActivationOf<kKind>::template fast<kPlain>(gate, up, numbers);
}
#endif

}  // namespace narrowmm::formats
