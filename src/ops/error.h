// Refusing a call. Messages read "function: argument is <what came>, expected <what is needed>".
#pragma once

// PyTorch's copy of fmt refuses stable-ABI builds, though it is header-only and calls nothing
// there.
#pragma push_macro("TORCH_TARGET_VERSION")
#undef TORCH_TARGET_VERSION
#include <fmt/format.h>
#pragma pop_macro("TORCH_TARGET_VERSION")

#include <string>

#include "narrowmm/matrix.h"

namespace narrowmm::ops {

[[noreturn]] void throw_invalid(const char* function, const std::string& message);

template <class... Args>
[[noreturn, gnu::cold, gnu::noinline]] void refuse(const char* function,
                                                   fmt::format_string<Args...> message,
                                                   Args&&... args) {
  throw_invalid(function, fmt::format(message, std::forward<Args>(args)...));
}

const char* name_of(Format format);
const char* name_of(Layout layout);
// "[rows, columns]", after the batches if there are several.
std::string shape_of(const Matrix& matrix);

}  // namespace narrowmm::ops
