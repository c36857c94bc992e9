// Lets a host, such as Python on Ctrl-C, end a long compilation.
#pragma once

#include <atomic>

namespace narrowmm {

// Throws to end the call. Any thread may be the one that calls it.
inline std::atomic<void (*)()> interrupt_check{[] {}};

}  // namespace narrowmm
