// What the library found on this machine, and what it has compiled.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

namespace narrowmm {

// "major.minor.patch"
const char* version();

struct Component {
  bool usable = false;
  std::string description;  // what was found, or what is wrong and how to mend it
};

struct SystemInfo {
  Component driver;
  Component compiler;
  Component blas;                  // cuBLASLt, without which large dense GEMMs are slower
  std::vector<Component> devices;  // by CUDA index
  std::string cache_directory;     // empty if kernels are not kept on disk
};

// Reports what is missing instead of throwing, and creates no CUDA context.
SystemInfo system_info();

// Since the process began. All stay constant across calls that a warm-up has covered.
struct KernelCounts {
  int64_t compiled = 0;
  int64_t read_from_disk = 0;
  int64_t loaded = 0;  // onto a device
};

KernelCounts kernel_counts();

}  // namespace narrowmm
