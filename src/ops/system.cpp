#include "narrowmm/system.h"

#include "cuda/blas/lt_library.h"
#include "cuda/runtime/compiler.h"
#include "cuda/runtime/device.h"
#include "cuda/runtime/settings.h"

namespace narrowmm {
namespace {

using std::to_string;

template <class Describe>
Component probe(Describe describe) {
  try {
    return {true, describe()};
  } catch (const std::exception& error) {
    return {false, error.what()};
  }
}

std::string describe_driver() {
  int number = 0;
  cuda::check(cuda::driver().version(&number), "reading the driver's version");
  return "CUDA " + to_string(number / 1000) + "." + to_string(number % 1000 / 10) + " at " +
         cuda::driver().library.path();
}

std::string describe_blas() {
  const cuda::LtLibrary& lt = cuda::lt_library();
  const bool is_old = lt.version < cuda::kFirstLtWithVectorScales;
  return "cuBLASLt " + to_string(lt.version / 10000) + "." + to_string(lt.version / 100 % 100) +
         "." + to_string(lt.version % 100) + " at " + lt.library.path() +
         (is_old ? "; for FP8 with row or block scales, install a CUDA 13 build of PyTorch" : "");
}

std::string describe_device(int index) {
  const cuda::Device& device = cuda::device_at(index);
  return device.card.name + ", " + device.architecture + ", " + to_string(device.card.sms) +
         " SMs, " + to_string(device.card.block_shared_bytes / 1024) + " KiB shared per block";
}

}  // namespace

const char* version() { return NARROWMM_VERSION; }

SystemInfo system_info() {
  SystemInfo info{
      .driver = probe(describe_driver),
      .compiler = probe([] { return cuda::compiler_version() + " at " + cuda::compiler_path(); }),
      .blas = probe(describe_blas),
      .cache_directory = cuda::settings().cache_directory};
  const int devices = info.driver.usable ? cuda::device_count() : 0;
  for (int index = 0; index < devices; ++index) {
    info.devices.push_back(probe([index] { return describe_device(index); }));
  }
  return info;
}

}  // namespace narrowmm
