// Python's interpreter lock, in a process that has Python.
//
// PyTorch takes it anew for each Python tensor that an op lets go of, and each time may wait for
// another thread. Holding it around them all makes that one wait.
#pragma once

#include <dlfcn.h>

#include <optional>

namespace narrowmm::pytorch {

class InterpreterLock {
 public:
  InterpreterLock() = default;
  ~InterpreterLock() {
    if (state_) python().release(*state_);
  }
  InterpreterLock(const InterpreterLock&) = delete;
  InterpreterLock& operator=(const InterpreterLock&) = delete;

  // Only on a thread that Python knows.
  void take() {
    const Python& api = python();
    if (api.thread_state != nullptr && api.thread_state() != nullptr) state_ = api.ensure();
  }

 private:
  template <class Function>
  static Function* find(const char* name) {
    return reinterpret_cast<Function*>(dlsym(RTLD_DEFAULT, name));
  }

  // All in Python's stable ABI.
  struct Python {
    void* (*thread_state)() = find<void*()>("PyGILState_GetThisThreadState");
    int (*ensure)() = find<int()>("PyGILState_Ensure");
    void (*release)(int) = find<void(int)>("PyGILState_Release");
  };

  static const Python& python() {
    static const Python functions;
    return functions;
  }

  std::optional<int> state_;
};

}  // namespace narrowmm::pytorch
