// The device-side headers, which the build copies into the library.
#pragma once

#include <span>

namespace narrowmm::cuda {

struct EmbeddedSource {
  const char* include_path;
  const char* text;
};

std::span<const EmbeddedSource> embedded_sources();

}  // namespace narrowmm::cuda
