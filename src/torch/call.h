// One call from PyTorch. It walks an options table, and fills in each row that the call gives.
// Every row checks types, shapes and devices, so that no view reaches outside its tensor.
#pragma once

#include <list>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "ops/options.h"
#include "torch/description.h"

namespace narrowmm::pytorch {

using ops::Access;
using ops::Leading;
using ops::Scope;

// The memory that a planned call needs, besides its arguments and its scratch.
struct Needs {
  struct Copy {
    size_t input;
    int32_t dtype;
  };
  std::vector<Copy> copies;           // contiguous ones, of inputs that no view can express
  std::vector<int64_t> result_sizes;  // empty if the call has an "out"
  int32_t result_dtype = 0;
  ptrdiff_t workspace = -1;  // among the outputs, if the call brings its scratch
};

class Call : public ops::Options {
 public:
  enum class Mode : uint8_t {
    kRun,
    kPlan,  // takes no memory: copies and the result are slots. Tensors may be on the meta device
    kList,  // has no arguments, and notes the rows that it walks
  };

  Call(const char* function_name, const Described& described, Mode call_mode);
  // The same call in Mode::kPlan.
  Call planning() const { return {function, described_, Mode::kPlan}; }

  void flag(const char* name, bool& value) override;
  void count(const char* name, int32_t& value, ops::Range range) override;
  void number(const char* name, float& value) override;
  void text(const char* name, std::string& value) override;
  void named(const char* name, int32_t& value, ops::Names names) override;
  void numbers(const char* name, PerBatch& value, int64_t batches) override;
  void vector(const char* name, Vector& value, int64_t batches, int64_t length) override;
  void values(const char* name, Vector& value, int64_t count) override;
  void items(const char* name, const void*& data, ops::Item item, int64_t count,
             Access access) override;
  void matrix(const char* argument, Matrix& matrix, Leading leading, Access access) override;
  bool sets(const char* name) const override { return mode == Mode::kList || has(name); }

  // Rows that are in no table, since C++ callers give them in other ways.
  void read_context();                                // max_sms, dependent_launch
  void read_workspace();                              // workspace, workspace_is_optional
  std::span<const int32_t> counts(const char* name);  // on the host, as long as the call lives
  // Reads out_dtype. If there is no "out", makes one like x but with `columns`.
  void finish_out(Matrix& out, Leading leading, int64_t columns);
  // "out_global_scale": one that is read, where one among the parts of "out" is written.
  void read_out_global_scale(Matrix& out, int64_t batches);

  bool has(const char* name) const { return find(name) != nullptr; }
  void require(std::initializer_list<const char*> names) const;
  // Throws if it is absent.
  const Tensor& tensor(const char* name, Part part = kData) const;
  // Refuses a tensor whose leading dimensions are neither those of x nor flat.
  void check_leading_like_x(const char* name) const;

  const Context& context() const { return context_; }
  // The caller's, or else `bytes` of new memory.
  Workspace workspace(int64_t bytes = 0);
  // Forgets the caller's if it is optional, and has less than `bytes`.
  void want_workspace(int64_t bytes);
  const Needs& needs() const { return needs_; }

  const char* const function;
  Mode mode;
  std::optional<Tensor> result;
  // For Python: each row's kind and scope, and whether it is written.
  std::map<std::string, std::tuple<const char*, const char*, bool>> listed;

 private:
  const Entry* find(const char* name) const;
  // Null if the call does not give it.
  const Entry* row(const char* name, const char* kind, Access access = Access::kRead);
  const Entry* value_row(const char* name, const char* kind);
  const Tensor* tensor_row(const char* name, Access access = Access::kRead);

  // An input is copied if need be; an output must be contiguous.
  const Tensor& contiguous(const char* name, Part part = kData);
  const Tensor& copy_of(const char* name, const Tensor& input, int32_t dtype);
  Format float_format_of(const char* name, const Tensor& values) const;
  PerBatch floats(const char* name, Part part, int64_t batches);
  void add_scales(const Entry& found, const char* argument, Leading leading, Matrix& matrix);

  Described described_;
  std::vector<Entry> entries_;
  Device device_;
  Context context_;
  Needs needs_;
  bool workspace_is_optional_ = false;
  std::vector<int32_t> counts_;
  std::list<Tensor> temporaries_;
};

}  // namespace narrowmm::pytorch
