#include "cuda/blas/lt_library.h"

#include <map>
#include <mutex>
#include <stdexcept>

#include "cuda/runtime/settings.h"

namespace narrowmm::cuda {

const LtLibrary& lt_library() {
  static const LtLibrary* const instance = new LtLibrary;
  return *instance;
}

bool has_lt_library() {
  static const bool found = [] {
    try {
      lt_library();
      return true;
    } catch (const std::runtime_error& error) {
      print_line(std::string("large dense GEMMs will be slower without cuBLASLt: ") + error.what());
      return false;
    }
  }();
  return found;
}

void check_blas(cublasStatus_t status, const char* action) {
  if (status == CUBLAS_STATUS_SUCCESS) return;
  const std::string message =
      std::string(action) + " failed: " + lt_library().status_string(status);
  if (status == CUBLAS_STATUS_INVALID_VALUE || status == CUBLAS_STATUS_NOT_SUPPORTED) {
    throw std::invalid_argument(message);
  }
  throw std::runtime_error(message);
}

cublasLtHandle_t lt_handle(const ContextGuard& guard) {
  static std::mutex mutex;
  static auto* const handles = new std::map<uint64_t, cublasLtHandle_t>;
  const uint64_t id = guard.id();
  thread_local std::pair<uint64_t, cublasLtHandle_t> last;
  if (last.second != nullptr && last.first == id) return last.second;
  const std::lock_guard lock(mutex);
  cublasLtHandle_t& handle = (*handles)[id];
  if (handle == nullptr) {
    const RelaxedCapture relaxed;
    check_blas(lt_library().create(&handle), "cublasLtCreate");
  }
  last = {id, handle};
  return handle;
}

}  // namespace narrowmm::cuda
