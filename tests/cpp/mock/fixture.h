#pragma once

#include <gmock/gmock.h>

#include "mock.h"
#include "narrowmm/context.h"
#include "narrowmm/tuning.h"

namespace narrowmm {

inline constexpr Context kH100{.backend = Backend::kCuda};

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
