// One call of an op: its tensors and its spec, turned into the library's views.
// Every accessor checks types, shapes and devices, so that no view reaches outside its tensor.
#pragma once

#include <list>
#include <optional>
#include <string>
#include <vector>

#include "narrowmm/activation.h"
#include "torch/spec.h"
#include "torch/tensor.h"

namespace narrowmm::pytorch {

inline const Role kX{"x"};
inline const Role kOut{"out"};
inline const Role kOutFormat{"out_format"};

// What a tensor's dimensions before the last two become.
enum class Leading : uint8_t { kBatches, kRows };

class Regions;
struct Repeat;

class Call {
 public:
  // A call that only plans may mix meta tensors with real ones.
  Call(const char* function_name, std::vector<Tensor> inputs, std::vector<Tensor> outputs,
       std::string_view spec, bool plans_only = false);

  const Context& context() const { return context_; }
  bool has(const Role& role) const { return spec_->find(role) != nullptr; }

  // Empty if absent.
  const std::string& text(const Role& role) const;
  double number(const Role& role, double if_absent) const;
  int32_t count(const Role& role, int32_t if_absent) const;
  bool flag(const Role& role, bool if_absent = false) const { return number(role, if_absent) != 0; }

  // Throws if it is absent.
  const Tensor& tensor(const Role& role, Part part = kData) const;
  // An input is copied if need be; an output must be contiguous.
  const Tensor& contiguous(const Role& role, Part part = kData);

  // Inputs whose strides no view can express are copied. Only weights may come out column-major.
  Matrix matrix(const Role& role, Leading leading, bool weights = false);
  // The role "out". If there is none, allocates one like x with `columns`, in "out_format".
  Matrix out(Leading leading, int64_t columns, int64_t batches = 1);
  // [length], or [batches, length]. The next three give nothing for an absent role.
  Vector vector(const Role& role, int64_t batches, int64_t length);
  // A number, or an FP32 tensor of 1 or `batches` values.
  PerBatch per_batch(const Role& role, int64_t batches, float if_absent);
  // Exactly `count` int32 values. An int64 input is converted.
  int32_t* integers(const Role& role, int64_t count);
  // Refuses a tensor whose leading dimensions are neither those of x nor flat.
  void check_leading_like_x(const Role& role) const;

  // Calls run(Workspace) with the role "workspace", or else with size() bytes of new memory.
  template <class Size, class Run>
  void with_workspace(Size size, Run run) {
    if (const std::optional<Workspace> given = given_workspace()) return run(*given);
    run(placeholders_ ? placeholders_->scratch : new_workspace(size()));
  }

  // Has the effect of run(*this), which does all its work through gemm() or moe(). On a GPU, only
  // the first call of its kind gets that far, and sees placeholders where addresses would be.
  void run_or_repeat(void (*run)(Call&));

  // What out() allocated, or null.
  const Tensor* result() const { return result_ ? &*result_ : nullptr; }
  AtenTensorHandle release_result();

  const char* const function;

 private:
  const Entry& entry(const Role& role) const;
  const Tensor& keep(Tensor tensor) { return temporaries_.emplace_back(std::move(tensor)); }
  const char* label(const Role& role) const { return label(role.name); }
  const char* label(const char* role) const;
  void add_scales(const Role& role, Leading leading, Matrix& matrix);
  PerBatch floats(const Role& role, Part part, int64_t batches);
  std::optional<Workspace> given_workspace();
  Workspace new_workspace(int64_t bytes);
  Repeat record(void (*run)(Call&), const Regions& regions);
  void replay(Repeat& repeat, Regions& regions);

  struct Placeholders {
    void* result;
    Workspace scratch;
  };

  std::vector<Tensor> inputs_;
  std::vector<Tensor> outputs_;
  std::shared_ptr<Spec> spec_;
  bool plans_only_;
  Device device_;
  Context context_;
  std::list<Tensor> temporaries_;
  std::optional<Placeholders> placeholders_;  // while recording
  CudaMemory scratch_;
  std::optional<Tensor> result_;
};

// Registers a name for the ops _run and _query. Define these at namespace scope.
struct Function {
  using Runner = void (*)(Call&);
  using Query = std::string (*)(Call&);  // returns JSON

  Function(const char* name, const char* error_label, Runner run);
  Function(const char* name, const char* error_label, Query ask);
  // Throws if there is no such query, or no such runner.
  static const Function& named(std::string_view name, bool asks);

  const char* label;  // starts the function's error messages
  Runner runner = nullptr;
  Query query = nullptr;
};

std::string json_strings(const std::vector<std::string>& texts);

}  // namespace narrowmm::pytorch
