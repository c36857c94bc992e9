#include "torch/refusals.h"

#include <string>

namespace narrowmm::pytorch {
namespace {

thread_local std::string last_refusal;

}  // namespace

void note_refusal(const char* message) { last_refusal = message; }

}  // namespace narrowmm::pytorch

extern "C" const char* narrowmm_last_refusal() { return narrowmm::pytorch::last_refusal.c_str(); }
