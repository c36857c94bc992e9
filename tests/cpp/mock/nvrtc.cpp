#include <nvrtc.h>

#include <algorithm>
#include <cstdlib>

#include "mock.h"

struct _nvrtcProgram {
  std::string expression;
  std::string log;
};

namespace {

std::mutex flags_mutex;
std::string flags;

template <class T, class Value>
nvrtcResult answer(T* out, Value value) {
  *out = value;
  return NVRTC_SUCCESS;
}

nvrtcResult copy_text(const std::string& text, char* out) {
  std::copy_n(text.c_str(), text.size() + 1, out);
  return NVRTC_SUCCESS;
}

}  // namespace

std::string mock::last_flags() {
  const std::lock_guard lock(flags_mutex);
  return flags;
}

nvrtcResult nvrtcVersion(int* major, int* minor) {
  const char* older = std::getenv("MOCK_NVRTC_12_MINOR");
  *major = older != nullptr ? 12 : 13;
  return answer(minor, older != nullptr ? std::stoi(older) : 99);
}
const char* nvrtcGetErrorString(nvrtcResult) { return "mock error"; }

nvrtcResult nvrtcCreateProgram(nvrtcProgram* program, const char*, const char*, int,
                               const char* const*, const char* const*) {
  return answer(program, new _nvrtcProgram);
}
nvrtcResult nvrtcDestroyProgram(nvrtcProgram* program) {
  delete *program;
  return answer(program, nullptr);
}
nvrtcResult nvrtcAddNameExpression(nvrtcProgram program, const char* expression) {
  return answer(&program->expression, expression);
}

nvrtcResult nvrtcCompileProgram(nvrtcProgram program, int count, const char* const* options) {
  const std::lock_guard lock(flags_mutex);
  flags.clear();
  for (int i = 0; i < count; ++i) flags += std::string(options[i]) + " ";
  const auto has = [&](const char* word) {
    return program->expression.find(word) != std::string::npos;
  };
  program->log = "Compiling entry function '" + program->expression + "': 16 bytes smem, " +
                 (has("spills") ? "8" : "0") + " bytes spill stores";
  return has("broken") ? NVRTC_ERROR_COMPILATION : NVRTC_SUCCESS;
}

nvrtcResult nvrtcGetLoweredName(nvrtcProgram program, const char*, const char** name) {
  return answer(name, program->expression.c_str());
}
nvrtcResult nvrtcGetProgramLogSize(nvrtcProgram program, size_t* size) {
  return answer(size, program->log.size() + 1);
}
nvrtcResult nvrtcGetProgramLog(nvrtcProgram program, char* log) {
  return copy_text(program->log, log);
}
nvrtcResult nvrtcGetCUBINSize(nvrtcProgram program, size_t* size) {
  return answer(size, program->expression.size() + 1);
}
nvrtcResult nvrtcGetCUBIN(nvrtcProgram program, char* cubin) {
  return copy_text(program->expression, cubin);
}
