#include "narrowmm/system.h"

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
      .cache_directory = cuda::settings().cache_directory};
  const int devices = info.driver.usable ? cuda::device_count() : 0;
  for (int index = 0; index < devices; ++index) {
    info.devices.push_back(probe([index] { return describe_device(index); }));
  }
  return info;
}

}  // namespace narrowmm
