#include "cuda/runtime/driver.h"

#include <stdexcept>

namespace narrowmm::cuda {
namespace {

std::string describe(const Driver& api, CUresult result) {
  const char* name = nullptr;
  const char* text = nullptr;
  if (api.error_name(result, &name) != CUDA_SUCCESS ||
      api.error_string(result, &text) != CUDA_SUCCESS) {
    return "CUDA error " + std::to_string(result);
  }
  return std::string(text) + " (" + name + ")";
}

}  // namespace

Driver::Driver() {
  if (const CUresult result = init(0); result != CUDA_SUCCESS) {
    throw std::runtime_error("the CUDA driver did not start: " + describe(*this, result) +
                             ". Check nvidia-smi and CUDA_VISIBLE_DEVICES.");
  }
}

const Driver& driver() {
  static const Driver* const instance = new Driver;
  return *instance;
}

void throw_driver_error(CUresult result, const std::string& action) {
  throw std::runtime_error(action + " failed: " + describe(driver(), result));
}

}  // namespace narrowmm::cuda
