// Refusing a call. Messages read "function: argument is <what came>, expected <what is needed>".
#pragma once

// PyTorch's copy of fmt refuses stable-ABI builds, though it is header-only and calls nothing
// there.
#pragma push_macro("TORCH_TARGET_VERSION")
#undef TORCH_TARGET_VERSION
#include <fmt/format.h>
#include <fmt/ranges.h>
#pragma pop_macro("TORCH_TARGET_VERSION")

#include <stdexcept>
#include <string>

namespace narrowmm {

template <class... Args>
[[noreturn, gnu::cold, gnu::noinline]] void refuse(const char* function,
                                                   fmt::format_string<Args...> message,
                                                   Args&&... args) {
  throw std::invalid_argument(
      fmt::format("{}: {}", function, fmt::format(message, std::forward<Args>(args)...)));
}

}  // namespace narrowmm
