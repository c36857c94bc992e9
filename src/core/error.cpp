#include "core/error.h"

#include <stdexcept>

namespace narrowmm {

void throw_invalid(const char* function, const std::string& message) {
  throw std::invalid_argument(std::string(function) + ": " + message);
}

}  // namespace narrowmm
