#include "cuda/runtime/compiler.h"

#include <nvrtc.h>
#include <sys/stat.h>

#include <cstdlib>
#include <memory>
#include <stdexcept>
#include <string_view>

#include "cuda/runtime/settings.h"
#include "cuda/runtime/shared_library.h"

namespace narrowmm::cuda {
namespace {

// NVRTC has no standard library. The types are those of 64-bit Linux.
constexpr char kCstdint[] = R"(#pragma once
using int8_t = signed char;
using int16_t = short;
using int32_t = int;
using int64_t = long;
using intptr_t = long;
using uint8_t = unsigned char;
using uint16_t = unsigned short;
using uint32_t = unsigned;
using uint64_t = unsigned long;
using uintptr_t = unsigned long;
namespace std {
using ::int8_t, ::int16_t, ::int32_t, ::int64_t, ::intptr_t;
using ::uint8_t, ::uint16_t, ::uint32_t, ::uint64_t, ::uintptr_t;
}
#define INT32_MAX 2147483647
#define INT32_MIN (-INT32_MAX - 1)
#define INT64_MAX 9223372036854775807L
#define INT64_MIN (-INT64_MAX - 1)
#define UINT32_MAX 4294967295U
#define UINT64_MAX 18446744073709551615UL
)";

constexpr int kOldestNvrtc = 1206;

struct Nvrtc {
  SharedLibrary library{{"libnvrtc.so.13", "libnvrtc.so.12"},
                        "Install a CUDA build of PyTorch or the CUDA toolkit, run `pip install "
                        "nvidia-cuda-nvrtc`, or set NARROWMM_CUDA_LIBRARY_DIR to NVRTC's folder."};

  NARROWMM_ENTRY(get_version, nvrtcVersion);
  NARROWMM_ENTRY(error_string, nvrtcGetErrorString);
  NARROWMM_ENTRY(create, nvrtcCreateProgram);
  NARROWMM_ENTRY(destroy, nvrtcDestroyProgram);
  NARROWMM_ENTRY(add_expression, nvrtcAddNameExpression);
  NARROWMM_ENTRY(compile, nvrtcCompileProgram);
  NARROWMM_ENTRY(lowered_name, nvrtcGetLoweredName);
  NARROWMM_ENTRY(log_size, nvrtcGetProgramLogSize);
  NARROWMM_ENTRY(log, nvrtcGetProgramLog);
  NARROWMM_ENTRY(cubin_size, nvrtcGetCUBINSize);
  NARROWMM_ENTRY(cubin, nvrtcGetCUBIN);

  int major = 0;
  int minor = 0;
  std::string version;

  Nvrtc() {
    check(get_version(&major, &minor));
    const std::string release = std::to_string(major) + "." + std::to_string(minor);
    if (major * 100 + minor < kOldestNvrtc) {
      throw std::runtime_error(library.path() + " is NVRTC " + release +
                               ", expected 12.6 or later. Install a build of PyTorch for CUDA 12.6 "
                               "or later, or run `pip install nvidia-cuda-nvrtc`.");
    }
    // NVRTC asks the loader for this by name, which does not look in a Python package.
    library.preload_neighbour("libnvrtc-builtins.so." + release);
    // It reports no patch level, so its size tells builds apart.
    struct stat file {};
    stat(library.path().c_str(), &file);
    version = "NVRTC " + release + " (" + std::to_string(file.st_size) + " bytes)";
  }

  void check(nvrtcResult result) const {
    if (result != NVRTC_SUCCESS) {
      throw std::runtime_error(std::string("NVRTC failed: ") + error_string(result));
    }
  }
};

const Nvrtc& nvrtc() {
  static const Nvrtc* const instance = new Nvrtc;
  return *instance;
}

using Program = std::shared_ptr<std::remove_pointer_t<nvrtcProgram>>;

Program create_program(const std::string& source) {
  std::vector<const char*> paths{"cstdint"};
  std::vector<const char*> texts{kCstdint};
  for (const EmbeddedSource& header : embedded_sources()) {
    paths.push_back(header.include_path);
    texts.push_back(header.text);
  }
  nvrtcProgram program = nullptr;
  nvrtc().check(nvrtc().create(&program, source.c_str(), "kernel.cu",
                               static_cast<int>(paths.size()), texts.data(), paths.data()));
  return {program, [](nvrtcProgram done) { nvrtc().destroy(&done); }};
}

template <class GetSize, class GetBytes>
std::string read_result(const Program& program, GetSize get_size, GetBytes get_bytes) {
  size_t size = 0;
  nvrtc().check(get_size(program.get(), &size));
  std::string bytes(size, '\0');
  nvrtc().check(get_bytes(program.get(), bytes.data()));
  return bytes;
}

// The sum of the numbers that stand before `label` in the log.
int total_before(const std::string& log, std::string_view label) {
  int total = 0;
  for (size_t at = log.find(label); at != std::string::npos; at = log.find(label, at + 1)) {
    const size_t start = log.find_last_not_of("0123456789", at - 1) + 1;
    total += static_cast<int>(std::strtol(log.c_str() + start, nullptr, 10));
  }
  return total;
}

}  // namespace

std::string compiler_path() { return nvrtc().library.path(); }

const std::string& compiler_version() { return nvrtc().version; }

std::vector<std::string> compile_flags(const std::string& architecture, bool hopper) {
  std::vector<std::string> flags{"--gpu-architecture=" + architecture, "--std=c++20",
                                 "--device-as-default-execution-space", "--ptxas-options=-v",
                                 hopper ? "-DNARROWMM_HOPPER=1" : "-DNARROWMM_HOPPER=0"};
  // NVRTC's own cache would start the driver, and keep a second copy of every kernel.
  if (nvrtc().major * 100 + nvrtc().minor >= 1209) flags.emplace_back("--no-cache");
  if (settings().line_info) flags.emplace_back("--generate-line-info");
  if (settings().debug_timeout) flags.emplace_back("-DNARROWMM_DEBUG_TIMEOUT=1");
  for (const std::string& define : settings().defines) flags.push_back("-D" + define);
  return flags;
}

Binary compile(const CompileJob& job) {
  const Nvrtc& api = nvrtc();
  const Program program = create_program(job.source);
  api.check(api.add_expression(program.get(), job.expression.c_str()));
  std::vector<const char*> flags;
  flags.reserve(job.flags.size());
  for (const std::string& flag : job.flags) flags.push_back(flag.c_str());
  const nvrtcResult result =
      api.compile(program.get(), static_cast<int>(flags.size()), flags.data());

  Binary binary;
  binary.log = read_result(program, api.log_size, api.log);
  std::erase(binary.log, '\0');
  if (result != NVRTC_SUCCESS) {
    throw std::runtime_error(api.version + " could not compile " + job.expression + " (" +
                             api.error_string(result) + "):\n" + binary.log);
  }
  const char* symbol = nullptr;
  api.check(api.lowered_name(program.get(), job.expression.c_str(), &symbol));
  binary.symbol = symbol;
  binary.cubin = read_result(program, api.cubin_size, api.cubin);
  return binary;
}

int static_shared_bytes(const Binary& binary) {
  // The header may hold other kernels, each with its own report.
  const std::string& log = binary.log;
  const size_t start = log.find("entry function '" + binary.symbol + "'");
  if (start == std::string::npos) return 0;
  const size_t end = log.find("entry function '", start + 1);
  return total_before(log.substr(start, end - start), " bytes smem");
}

bool has_slow_code(const Binary& binary) {
  const std::string& log = binary.log;
  return total_before(log, " bytes stack frame") > 0 || total_before(log, " bytes spill") > 0 ||
         log.find("Potential Performance Loss") != std::string::npos;
}

}  // namespace narrowmm::cuda
