#include "ops/error.h"

#include <array>
#include <stdexcept>

#include "formats/format_list.h"

namespace narrowmm::ops {

void throw_invalid(const char* function, const std::string& message) {
  throw std::invalid_argument(std::string(function) + ": " + message);
}

const char* name_of(Format format) {
  return formats::is_known(format) ? formats::format_info(format).name : "an unknown format";
}

const char* name_of(Layout layout) {
  constexpr std::array kNames = {"row_major", "column_major", "block_major",
                                 "packed16",  "packed8",      "sparse"};
  const auto index = static_cast<size_t>(layout);
  return index < kNames.size() ? kNames[index] : "an unknown layout";
}

std::string shape_of(const Matrix& matrix) {
  const std::string batches = matrix.batches == 1 ? "" : std::to_string(matrix.batches) + ", ";
  return "[" + batches + std::to_string(matrix.rows) + ", " + std::to_string(matrix.columns) + "]";
}

}  // namespace narrowmm::ops
