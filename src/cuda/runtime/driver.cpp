#include "cuda/runtime/driver.h"

#include <memory>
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

const Driver* load_driver() {
  auto api = std::make_unique<Driver>();
  if (const CUresult result = api->init(0); result != CUDA_SUCCESS) {
    throw std::runtime_error("the CUDA driver did not start: " + describe(*api, result) +
                             ". Check nvidia-smi and CUDA_VISIBLE_DEVICES.");
  }
  return api.release();
}

}  // namespace

const Driver& driver() {
  static const Driver* const instance = load_driver();
  return *instance;
}

void throw_driver_error(CUresult result, const std::string& action) {
  throw std::runtime_error(action + " failed: " + describe(driver(), result));
}

}  // namespace narrowmm::cuda
