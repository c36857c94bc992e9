// What Python can run or ask by name. Most join a `read`, which makes the arguments of a function
// of the C++ API from a Call, to that function.
#pragma once

#include <functional>

#include "cuda/runtime/plan.h"
#include "torch/call.h"

namespace narrowmm::pytorch {

struct Function {
  const char* name;
  const char* label = name;         // starts its error messages
  std::function<void(Call&)> read;  // reads every argument that the function takes, and no more
  std::function<void(Call&)> run;
  std::function<cuda::Plan(Call&)> plan;  // what `run` would launch on a GPU
  std::function<std::string(Call&)> ask;  // instead of `run`; returns JSON
};

// Define one at namespace scope, to add its functions to all().
struct Functions {
  Functions(std::initializer_list<Function> added);

  static std::map<std::string_view, Function>& all();
  // Throws if there is no such question, or no such runner.
  static const Function& named(std::string_view name, bool asks);
};

// Runs launch(context, args).
Function runner(const char* name, auto read, auto launch) {
  return {
      .name = name, .read = read, .run = [=](Call& call) { launch(call.context(), read(call)); }};
}

// Runs launch(context, args, workspace), with as much as bytes(context, args) asks for.
Function runner(const char* name, auto read, auto launch, auto bytes) {
  const auto run = [=](Call& call) {
    const auto args = read(call);
    launch(call.context(), args, call.workspace(bytes(call.context(), args)));
  };
  return {.name = name, .read = read, .run = run};
}

// The same, for a function that may make its own "out" and whose plans are kept.
Function planned_runner(const char* name, auto read, auto launch, auto bytes, auto planner) {
  const auto run = [=](Call& call) {
    Call dry = call.planning();  // checks the call before anything is allocated for it
    const int64_t needed = bytes(dry.context(), read(dry));
    const auto args = read(call);
    launch(call.context(), args, call.workspace(needed));
  };
  const auto plan = [=](Call& call) {
    const auto args = read(call);
    // No GPU holds an output that outreaches its slot. A size past a limit is reported first.
    if (call.result && call.result->spanned_bytes() >= cuda::Binding::kReachBytes) {
      bytes(call.context(), args);
      throw_out_of_memory(call.tensor("x").device, call.result->spanned_bytes());
    }
    return planner(call.context(), args, call.workspace());
  };
  return {.name = name, .read = read, .run = run, .plan = plan};
}

// Gives answer(context, args): nothing, a number or a list of names, which fmt writes as JSON does.
Function question(const char* name, const char* label, auto read, auto answer) {
  const auto ask = [=](Call& call) -> std::string {
    const auto args = read(call);
    if constexpr (std::is_void_v<decltype(answer(call.context(), args))>) {
      answer(call.context(), args);
      return "null";
    } else {
      return fmt::format("{}", answer(call.context(), args));
    }
  };
  return {.name = name, .label = label, .read = read, .ask = ask};
}

// Gives the result, if the call has no "out" and the function makes one.
std::optional<Tensor> run(const Function& function, const Described& described);

}  // namespace narrowmm::pytorch
