// What Python can run or ask by name. Define these at namespace scope.
#pragma once

#include <optional>
#include <span>

#include "cuda/runtime/plan.h"
#include "torch/call.h"

namespace narrowmm::pytorch {

struct Function {
  using Reader = void (*)(Call&);  // reads every argument that the function takes, and no more
  using Runner = void (*)(Call&);
  using Planner = cuda::Plan (*)(Call&);  // what the runner would launch on a GPU
  using Query = std::string (*)(Call&);   // returns JSON

  // `error_label` starts the function's error messages.
  Function(const char* function_name, const char* error_label, Runner run, Reader read,
           Planner plan = nullptr);
  Function(const char* function_name, const char* error_label, Query ask, Reader read = nullptr);

  // Throws if there is no such query, or no such runner.
  static const Function& named(std::string_view name, bool asks);
  static std::span<const Function* const> all();

  const char* name;
  const char* label;
  Reader reader;
  Runner runner = nullptr;
  Planner planner = nullptr;
  Query query = nullptr;
};

// The Reader that calls kRead and drops what it gives.
template <auto kRead>
void only(Call& call) {
  kRead(call);
}

// Gives the result, if the call has no "out" and the function makes one.
std::optional<Tensor> run(const Function& function, const Described& described);

std::string json_strings(const std::vector<std::string>& texts);

}  // namespace narrowmm::pytorch
