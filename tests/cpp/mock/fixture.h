#pragma once

#include <gmock/gmock.h>

#include "mock.h"
#include "narrowmm/context.h"
#include "narrowmm/gemm.h"
#include "narrowmm/quantize.h"
#include "narrowmm/tuning.h"

namespace narrowmm {

inline constexpr Context kH100{.backend = Backend::kCuda};

inline Context on_device(int device) { return {.backend = Backend::kCuda, .device = device}; }

// Far apart, and never followed.
inline void* address_at(int place) { return reinterpret_cast<void*>(uintptr_t(place) << 44); }

inline Matrix view_at(int place, Format format, int64_t batches, int64_t rows, int64_t columns) {
  Matrix matrix = describe(format, batches, rows, columns);
  matrix.data = address_at(place);
  if (format == Format::kFp8Row) matrix.scales = address_at(place + 16);
  return matrix;
}

// cuBLASLt, which a mock driver cannot serve, does not take this pair.
inline GemmArgs gemm_of(int64_t rows, int64_t n = 256, int64_t k = 512) {
  return {.x = view_at(1, Format::kBf16, 1, rows, k),
          .up = {view_at(2, Format::kFp8Row, 1, n, k)},
          .out = view_at(3, Format::kBf16, 1, rows, n)};
}

class MockTest : public testing::Test {
 protected:
  void SetUp() override {
    cuCtxSetCurrent(nullptr);
    launches.clear();
    mock::state().capturing = false;
    mock::state().fail_loads = false;
    mock::state().microseconds = nullptr;
    use_tuning_file("");
  }

  std::vector<mock::Launch>& launches = mock::state().launches;
};

// Matches a function that throws `Error` with `text` in its message.
template <class Error>
auto fails_with(const char* text) {
  return testing::ThrowsMessage<Error>(testing::HasSubstr(text));
}

}  // namespace narrowmm
