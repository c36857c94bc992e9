// NVRTC: from embedded sources to a cubin. Needs no GPU.
#pragma once

#include <span>
#include <string>
#include <vector>

namespace narrowmm::cuda {

// The device-side headers, which the build copies into the library.
struct EmbeddedSource {
  const char* include_path;
  const char* text;
};

std::span<const EmbeddedSource> embedded_sources();

struct CompileJob {
  std::string source;      // may include any embedded header, and <cstdint>
  std::string expression;  // names a __global__ function
  std::vector<std::string> flags;
};

struct Binary {
  std::string symbol;
  std::string log;  // with ptxas's report of resources
  std::string cubin;

  bool operator==(const Binary&) const = default;
};

// These throw std::runtime_error, with the remedy, if NVRTC is missing.
std::string compiler_path();
// The same for every copy of one build of NVRTC.
const std::string& compiler_version();

std::vector<std::string> compile_flags(const std::string& architecture, bool hopper);

// Throws std::runtime_error with the compiler's messages.
Binary compile(const CompileJob& job);

// What the log says.
int static_shared_bytes(const Binary& binary);
// Spills, other local memory, serialised wgmma or an ignored setmaxnreg.
bool has_slow_code(const Binary& binary);

}  // namespace narrowmm::cuda
